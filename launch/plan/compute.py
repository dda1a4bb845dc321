"""The time that a pass takes on one GPU, for compiled layers and the Triton kernels.

Matrix products and attention are counted exactly. All else is bound by memory, and is given as the values that it reads
or writes. Those counts are fitted to the prices of the real kernels, in tests/cuda/prices.json.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from longcarry.launch.engine.settings import sums_locally
from longcarry.launch.plan import rates
from longcarry.launch.plan.work import Work
from longcarry.model.memories import memories_of
from longcarry.model.memory import Memory
from longcarry.model.moda import SUMS, DepthPath, LinearPath

FP8 = 1  # the bytes of a value
LINEAR_TILE = 64  # tokens, for each of which linear attention stores its sums


class Cost(NamedTuple):
    """Seconds."""

    forward: float
    backward: float


class PassTime(NamedTuple):
    """Seconds."""

    forward: float  # through the layers and the memories
    head: float  # with the loss and its gradient
    backward: float  # with any recomputation, and the summing of the weights' gradients


def pass_time(work: Work, document: int) -> PassTime:
    """`document` is the length of every document, in tokens."""
    model = work.config.model
    layer = _total([_attention(work, document), _mlp(work)])
    blocks = [layer] * model.num_hidden_layers
    for memory in memories_of(model):
        blocks += _memory(work, memory)
    forward, backward = _total(blocks)
    if work.config.train.activation_checkpointing:
        backward += forward
    return PassTime(forward, _head(work), backward + _summing(work))


def passes_seconds(work: Work, time: PassTime) -> float:
    """All passes of a step."""
    return work.passes * sum(time) + work.extra_forwards * time.forward


def attended_keys(work: Work, document: int) -> float:
    """The mean over a document's queries."""
    config = work.config
    if config.train.carry == "none":
        document = min(document, config.data.chunk)
    filling = min(document, config.model.window)  # the first queries, which see 1, 2, 3 and so on
    return (filling * (filling + 1) / 2 + (document - filling) * filling) / document


def _total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def _product(tokens: int, inputs: int, outputs: int, width: int, speeds: dict[int, float]) -> float:
    """A matrix applied to each token. Either of its gradients takes as long."""
    traffic = width * (tokens * (inputs + outputs) + inputs * outputs)
    return rates.kernel_seconds(traffic, 2 * tokens * inputs * outputs, speeds[width])


def _library_product(work: Work, inputs: int, outputs: int, width: int) -> float:
    return _product(work.tokens, inputs, outputs, width, rates.LIBRARY_PRODUCTS)


def _moving(work: Work, forward: float, backward: float, launches: int) -> Cost:
    """Kernels that read or write so many values for each token, in so many launches each way."""
    by_value = work.tokens * work.width
    return Cost(*(rates.kernel_seconds(by_value * values, launches=launches) for values in (forward, backward)))


def _backbone_gradients(work: Work) -> int:
    """The products that a matrix takes in the backward pass. A frozen one has only its input's gradient."""
    return 1 if work.frozen else 2


def _attention(work: Work, document: int) -> Cost:
    """With its projections, and the layer's norms and residuals."""
    model = work.config.model
    hidden = model.hidden_size
    keys_and_values = 2 * model.num_key_value_heads * model.head_dim
    projections = _library_product(work, hidden, hidden + keys_and_values, work.width)
    projections += _library_product(work, hidden, hidden, work.width)
    one_product = 2 * work.tokens * hidden * attended_keys(work, document) / rates.SOFTMAX_ATTENTION
    with_the_window = keys_and_values * (1 + model.window / work.length)
    costs = [
        Cost(projections, _backbone_gradients(work) * projections),
        Cost(2 * one_product, 5 * one_product),
        _moving(work, 14 * hidden, 19 * hidden, launches=6),  # norms, residuals and the queries' RoPE
        _moving(work, 6 * with_the_window, 6 * with_the_window, launches=4),  # the keys' RoPE, and the cache
    ]
    if model.sinks:  # each token gathers its own, in fp32
        sinks = 4 / work.width * (model.sinks * keys_and_values + hidden)
        costs.append(_moving(work, 4 * sinks, 10 * sinks, launches=6))
    return _total(costs)


def _mlp(work: Work) -> Cost:
    """SwiGLU is fused into the gate and up projections, and its gradient into the down projection's."""
    model = work.config.model
    hidden = model.hidden_size
    inner = model.intermediate_size
    fp8 = work.config.train.fp8
    narrowest = FP8 if fp8 else work.width
    down = _library_product(work, inner, hidden, work.width)

    forward = _product(work.tokens, hidden, 2 * inner, narrowest, rates.TRITON_PRODUCTS) + down
    forward += rates.kernel_seconds(4 * hidden * inner * work.width)  # laying the two weights side by side
    traffic = work.tokens * (hidden + 4 * inner) * work.width
    backward = rates.kernel_seconds(traffic, 2 * work.tokens * hidden * inner, rates.TRITON_PRODUCTS[work.width])
    backward += _backbone_gradients(work) * _library_product(work, hidden, 2 * inner, narrowest)
    if not work.frozen:
        backward += down
    costs = [Cost(forward, backward)]
    if fp8:
        costs.append(_moving(work, 3 * hidden, 5 * hidden, launches=4))  # the casts
    return _total(costs)


def _memory(work: Work, memory: Memory[Any]) -> list[Cost]:
    """For each layer that has it."""
    if isinstance(memory, DepthPath):
        return [_depth_path(work, memory, layer) for layer in memory.layers()]
    cost = _linear_path(work, memory) if isinstance(memory, LinearPath) else _injector(work, memory)
    return [cost] * len(memory.layers())


def _blend(work: Work) -> Cost:
    hidden = work.config.model.hidden_size
    return _moving(work, 4 * hidden, 8 * hidden, launches=2)


def _linear_path(work: Work, path: LinearPath) -> Cost:
    model = work.config.model
    keys_and_values = 2 * model.num_key_value_heads * model.head_dim
    sums = 4 / work.width * math.prod(path.state_shapes()[SUMS]) / LINEAR_TILE
    forward = 2 * model.hidden_size + 2 * keys_and_values + 3 * sums
    backward = 7 * model.hidden_size + 5 * keys_and_values + 4 * sums
    return _total([_moving(work, forward, backward, launches=4), _blend(work)])


def _depth_path(work: Work, path: DepthPath, layer: int) -> Cost:
    """It projects the outputs of all earlier layers, which take no gradient."""
    hidden = work.config.model.hidden_size
    keys_and_values = 2 * path.options.depth_kv_heads * work.config.model.head_dim
    projection = _product(layer * work.tokens, hidden, keys_and_values, work.width, rates.LIBRARY_PRODUCTS)
    one_way = layer * keys_and_values + 2 * hidden
    return _total([Cost(projection, projection), _moving(work, one_way, 2 * one_way, launches=1), _blend(work)])


def _injector(work: Work, memory: Memory[Any]) -> Cost:
    """A user's memory is taken to move as many values as DSRN does, for a state of its size."""
    hidden = work.config.model.hidden_size
    layer = memory.layers()[0]
    shapes = {name: work.parameters[f"{memory.module_name(layer)}.{name}"].shape for name in memory.weights(layer)}
    products = work.tokens * memory.flops_per_token(layer, shapes) / rates.LIBRARY_PRODUCTS[work.width]
    channels = sum(min(math.prod(shape), hidden) for shape in memory.state_shapes().values())
    scans = _moving(work, 6 * channels, 13 * channels, launches=6)
    costs = [Cost(products / 3, 2 * products / 3), scans, _moving(work, 15 * hidden, 20 * hidden, launches=12)]
    if work.layout.split.ranks > 1:  # a rank scans once for its summary, and again from the state that it is sent
        costs.append(Cost(scans.forward, scans.backward if work.gradient_crosses_ranks else 0.0))
    return _total(costs)


def _head(work: Work) -> float:
    model = work.config.model
    fp8 = work.config.train.fp8
    seconds = 2 * _library_product(work, model.hidden_size, model.vocab_size, FP8 if fp8 else work.width)
    by_logit = 2 * work.width + (FP8 if fp8 else 0)
    seconds += rates.kernel_seconds(work.tokens * model.vocab_size * by_logit)
    if not work.frozen:
        seconds += _library_product(work, model.hidden_size, model.vocab_size, work.width)
        seconds += rates.kernel_seconds(work.table_values * (4 + 5 * work.width))  # its gradient, and the embedding's
    return seconds


def _summing(work: Work) -> float:
    """Adding each gradient to its fp32 sum. DeepSpeed's own way first copies it to a bucket, casts it and scales it."""
    by_value = 8 + work.width if sums_locally(work.config) else 16 + 3 * work.width
    return sum(rates.kernel_seconds(by_value * parameter.size) for parameter in work.learning)
