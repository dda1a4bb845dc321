"""Before a stage's first step, compare the code that will train with eager portable fp32, on each rank's own device.

A compiler's mistakes depend on the device, the shapes and what is fused with what. So the proof is a shallow copy of
the model, with one block for each compiled graph, that goes through the run's own kinds of passes at its own sizes.
"""

import gc
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from longcarry.configs.schema import Config, ModelConfig
from longcarry.data.loader.batches import MicroBatch
from longcarry.data.loader.lanes import MASKED
from longcarry.data.loader.split import pass_length, split_of
from longcarry.kernels.backends import PORTABLE
from longcarry.kernels.checks import deviation, relative_error, root_mean_square
from longcarry.launch.engine.engine import resemble_zero_3
from longcarry.launch.engine.rings import join_ring
from longcarry.launch.runtime.environment import node_name
from longcarry.launch.runtime.precision import DTYPES
from longcarry.launch.runtime.ranks import Ranks
from longcarry.launch.runtime.reports import UnfitNodes
from longcarry.launch.trainer import carry
from longcarry.model.block import Execution
from longcarry.model.claims import EMBEDDING, claims_of
from longcarry.model.decoder import Output
from longcarry.model.head import scores_by_token
from longcarry.model.ring import Ring
from longcarry.model.state import State
from longcarry.model.weights import assemble, initial_weight

Named = dict[str, Tensor]

TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2, "fp8": 0.25}
FEW_VALUES = 16
INPUT_IDS = 256  # nothing that is compiled sees the embedding, so the proof's is small
AFTER_A_CUT = 4  # tokens; over a whole chunk, the loss of a short-lived state would drown


def prove(config: Config, execution: Execution, rows: int, ranks: Ranks, frozen: bool) -> None:
    """Logs the verdict, or raises it. All ranks must call it together."""
    train = config.train
    if execution.kernels == PORTABLE and not execution.compiled:
        return  # the run is the reference
    began = time.perf_counter()
    tolerance = TOLERANCES["fp8" if train.fp8 else train.precision]
    ring = join_ring(config, ranks)
    by_place = ranks.by_place(_errors(config, execution, rows, ranks, frozen, ring))
    if ring and _largest(by_place) > tolerance:  # a ring spreads one device's fault, so see where it is without
        alone = ranks.by_place(_errors(config, execution, rows, ranks, frozen, None))
        if _largest(alone) > tolerance:
            by_place = alone
    gc.collect()  # compiling leaves the shallow model in a cycle, and at 7B that holds 3 GiB
    if ranks.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(ranks.device)  # the logged peak is training's

    faults = []
    for place, errors in by_place.items():
        if wrong := [name for name, error in errors.items() if error > tolerance]:
            worst = max(wrong, key=errors.__getitem__)
            faults.append(f"on {place}, {len(wrong)} of {len(errors)} results; {worst} is off by {errors[worst]:.1e}")
    if faults:
        is_wrong = [max(errors.values()) > tolerance for errors in by_place.values()]
        nodes = compress(ranks.gather(node_name()), is_wrong)
        raise UnfitNodes(
            f"the fast path differs from eager portable fp32 by more than {tolerance:g}, so the run would learn from "
            f"wrong gradients. It is wrong on {len(faults)} of {ranks.size} ranks: {'; and '.join(faults[:4])}.\n"
            "Leave out a node that is wrong alone. Otherwise try another release of torch, or turn off in turn "
            "train.fp8=false, train.compile=false and train.kernels=portable",
            nodes,
            is_every_rank=all(is_wrong),
        )
    errors = next(iter(by_place.values()))
    largest = _largest(by_place)
    length = pass_length(config, ranks.size)
    ranks.say(
        f"proof: passed on [{rows}, {length}] tokens in {time.perf_counter() - began:.0f} s; {len(errors)} "
        f"outputs and gradients are within {largest:.1e} of eager portable fp32, where {tolerance:g} is allowed"
    )


def _largest(by_place: dict[str, dict[str, float]]) -> float:
    return max(max(errors.values()) for errors in by_place.values())


def _errors(
    config: Config, execution: Execution, rows: int, ranks: Ranks, frozen: bool, ring: Ring | None
) -> dict[str, float]:
    chunks = _random_chunks(config, rows, pass_length(config, ranks.size), ring is not None)
    outputs, gradients = Trial(config, execution, ranks, frozen, ring, is_reference=False).results([chunks])
    # A row at a time, and recomputing its activations, the reference needs little more memory than training does.
    by_row = [[MicroBatch(*(array[row, None] for array in micro)) for micro in chunks] for row in range(rows)]
    plain = Execution(activation_checkpointing=True)
    right_outputs, right_gradients = Trial(config, plain, ranks, frozen, ring, is_reference=True).results(by_row)

    errors = {name: relative_error(outputs[name], right) for name, right in right_outputs.items() if right.numel()}
    typical = median(map(root_mean_square, right_gradients.values()))
    errors |= {name: deviation(gradients[name], right, typical) for name, right in right_gradients.items()}
    # Among few values, all may be near 0 by chance, which would make mere rounding look large beside them.
    results = right_outputs | right_gradients
    return {name: error / (1 + FEW_VALUES / results[name].numel()) for name, error in errors.items()}


def shallow(model: ModelConfig) -> ModelConfig:
    """One layer, and one injector of each memory. The depth path has three graphs: for 0, 1 and more earlier layers."""
    layers = min(3, model.num_hidden_layers) if model.has_depth_path else 1
    return model.model_copy(update={"num_hidden_layers": layers, "tie_word_embeddings": False}).with_stride(layers)


def _random_chunks(config: Config, rows: int, chunk: int, in_a_ring: bool) -> list[MicroBatch]:
    """Each row has short documents, one that crosses the first cut, more short ones, and one that ends the row."""
    random = np.random.default_rng(0)
    # Only a middle chunk both gets and hands on a state's gradient, and only the third keeps a state from end to end.
    count = 3 if config.train.carry == "exact" or in_a_ring else 2
    shape = (rows, count * chunk)
    tokens = random.integers(min(INPUT_IDS, config.model.vocab_size), size=shape)
    targets = random.integers(config.model.vocab_size, size=shape)
    targets[:, 15::16] = MASKED
    t = np.arange(count * chunk)
    among_short_ones = (t < chunk // 4) | ((t >= 11 * chunk // 8) & (t < 13 * chunk // 8))
    starts = among_short_ones & (random.random(shape) < 0.04)
    starts[:, 0] = True
    parts = (np.split(array, count, 1) for array in (tokens, starts, targets))
    # Copies, with the strides of training's batches: a single row counts as contiguous at any stride.
    return [MicroBatch(*map(np.ndarray.copy, micro)) for micro in zip(*parts, strict=True)]


class Trial:
    """The shallow model, in `Engine`'s place for the procedures of `carry`."""

    def __init__(
        self, config: Config, execution: Execution, ranks: Ranks, frozen: bool, ring: Ring | None, is_reference: bool
    ) -> None:
        self.config = config
        self.ranks = ranks
        self.split = split_of(config, ranks.rank, ranks.size)
        self._ring = ring
        self.dtype = torch.float32 if is_reference else DTYPES[config.train.precision]
        self._state_gradients: list[Tensor] = []
        self._generator = torch.Generator(ranks.device).manual_seed(0)
        self._shallow = shallow(config.model)
        self.model = assemble(self._shallow, self._random_weight, execution)
        self._quieten_the_stream()
        if config.train.zero_stage == 3 and not is_reference:
            resemble_zero_3(self.model)  # or training would compile anew, and need not get the code that was proved
        claims = claims_of(self._shallow)
        for name, weight in self.model.named_parameters():
            # The embedding's gradient shows that of the first layer's input, so it is taken even when frozen.
            weight.requires_grad_(claims[name].learns(frozen) or name == EMBEDDING)

    def _random_weight(self, name: str, shape: Sequence[int]) -> Tensor:
        """A weight that bf16 holds exactly. The true initial ones would not do, since a new memory adds nothing."""
        size = (INPUT_IDS, shape[1]) if name == EMBEDDING else tuple(shape)
        weight = torch.randn(size, generator=self._generator, device=self.ranks.device)
        if weight.ndim < 2:
            weight = 0.2 * weight + initial_weight(self._shallow, 0, name, shape).to(weight.device)
        elif name != EMBEDDING:
            weight *= shape[1] ** -0.5
        return weight.bfloat16().to(self.dtype)

    @torch.no_grad()
    def _quieten_the_stream(self) -> None:
        """Keep the residual stream clear of DSRN's clamp, where rounding alone would switch a gradient on or off."""
        writers = [self.model.embed_tokens.weight]
        for layer in self.model.layers:
            writers += [layer.get_parameter("self_attn.o_proj.weight"), layer.get_parameter("mlp.down_proj.weight")]
        for weight in writers:
            weight.copy_((0.3 * weight.float()).bfloat16())

    def forward(self, batch: MicroBatch, state: State, **options: Any) -> Output:
        tokens, starts, targets = map(self.ranks.upload, batch)
        return self.model(tokens, starts, state, targets, ring=self._ring, **options)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def gradient_of(self, leaf: Tensor) -> Tensor:
        assert leaf.grad is not None
        self._state_gradients.append(leaf.grad)
        return leaf.grad

    def results(self, groups: list[list[MicroBatch]]) -> tuple[Named, Named]:
        """What belongs to the rows, for all groups of them, and each weight's gradient."""
        parts = defaultdict(list)
        for chunks in groups:
            for name, output in self._outputs(chunks).items():
                parts[name].append(output)
        outputs = {name: torch.cat(tensors) for name, tensors in parts.items()}
        outputs["the loss"] = outputs["the loss"].sum()
        gradients = {
            f"the gradient of {name}": torch.zeros_like(weight) if weight.grad is None else weight.grad
            for name, weight in self.model.named_parameters()
            if weight.requires_grad
        }
        return outputs, gradients

    def _outputs(self, chunks: list[MicroBatch]) -> Named:
        self._state_gradients.clear()
        streams: list[Tensor] = []
        losses: list[Tensor] = []

        def note(output: Output) -> Tensor:
            loss = carry.summed_loss(output)
            losses.append(loss.detach())
            return loss

        state = State.zeros(self.model.config, len(chunks[0].tokens), self.dtype, self.ranks.device)
        with self.model.norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0].detach())):
            state = carry.PROCEDURES[self.config.train.carry](self, chunks, state, note)
            if self.config.evaluates:
                self._score(chunks[-1], state)
        outputs = {"the loss": torch.stack(losses)}
        for number, stream in enumerate(streams, 1):
            outputs[f"the output of pass {number}"] = stream
            outputs[f"the first outputs of pass {number}"] = stream[:, :AFTER_A_CUT]
        for name, tensor in state.tensors().items():
            outputs[f"the state {name}"] = tensor
        for number, gradient in enumerate(self._state_gradients, 1):
            outputs[f"gradient {number} across a cut"] = gradient
        return outputs

    @torch.no_grad()
    def _score(self, piece: MicroBatch, state: State) -> None:
        """An evaluation takes whole chunks, and no ring."""
        tokens, starts, targets = (self.ranks.upload(np.tile(array, self.split.pieces)) for array in piece)
        self.model(tokens, starts, state, targets, predict=scores_by_token)
