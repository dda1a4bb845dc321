"""The GPU memory that a step takes beyond what it keeps, worked out from the config.

The counts follow what torch saves for the backward pass. `make cuda-check` holds them to the CUDA allocator's peak.
"""

import math
from typing import Any

from longcarry.configs.schema import Config
from longcarry.kernels.loss import TILE
from longcarry.launch.engine.settings import deepspeed_config
from longcarry.launch.plan.work import Work
from longcarry.model.memories import memories_of
from longcarry.model.memory import InjectedMemory, Memory
from longcarry.model.moda import LinearPath

LIBRARY_WORKSPACES = 48 * 2**20  # cuBLAS's


def activations(work: Work) -> float:
    """Bytes at the peak of a pass, which comes in the loss or early in the backward pass."""
    config = work.config
    model = config.model
    by_value = work.tokens * work.width  # the bytes of one value for each token
    blocks = [_layer(work)] * model.num_hidden_layers
    for memory in memories_of(model):
        for index in memory.layers():
            values = memory.saved_values(index, work.width, _is_compiled(config))
            if work.gradient_crosses_ranks:
                values += _for_summaries(work, memory)
            if isinstance(memory, InjectedMemory):
                blocks.append(values)
            else:  # it lies inside the layer
                blocks[index] += values

    saved: float = 3 * model.hidden_size  # the last norm's and the head's
    if model.has_depth_path:
        saved += (model.num_hidden_layers - 1) * model.hidden_size
    in_backward = 2.0 * (model.intermediate_size + model.hidden_size)  # the gradients inside one MLP
    if config.train.activation_checkpointing:
        saved += len(blocks) * model.hidden_size
        in_backward += max(blocks)
    else:
        saved += sum(blocks)
    passing = max(_loss(work), by_value * in_backward)
    return by_value * saved + passing + _gathered_weights(work) + LIBRARY_WORKSPACES


def _for_summaries(work: Work, memory: Memory[Any]) -> float:
    """The further values that a memory saves for each token in a ring."""
    if isinstance(memory, LinearPath):  # its keys and values in fp32
        model = work.config.model
        return 2 * model.num_key_value_heads * model.head_dim * 4 / work.width
    return sum(map(math.prod, memory.state_shapes().values()))  # the states of a second scan


def _is_compiled(config: Config) -> bool:
    return config.train.compile is not False


def _kept_by_the_mlp(config: Config) -> int:
    """How many of its inner tensors. Uncompiled, a Hopper GPU's fused kernels keep only 2."""
    train = config.train
    if train.fp8:
        return 2
    if not _is_compiled(config):
        return 4
    return 2 if train.precision == "bf16" and train.kernels != "portable" else 3


def _layer(work: Work) -> float:
    """The values that a layer saves for each token, without its memories. One in fp32 counts as two in bf16."""
    model = work.config.model
    hidden = model.hidden_size
    in_fp32 = 4 // work.width
    keys_and_values = 2 * model.num_key_value_heads * model.head_dim

    values = 6.5 * hidden + keys_and_values * (1 + model.window / work.length)
    values += _kept_by_the_mlp(work.config) * model.intermediate_size
    if model.sinks:
        values += in_fp32 * (model.sinks * keys_and_values + hidden) + hidden
    return values


def _loss(work: Work) -> int:
    """Bytes: the head's fp32 gradient, and a tile's logits, which the Triton kernel overwrites with theirs."""
    config = work.config
    model = config.model
    width = work.width
    by_logit = width
    if config.train.kernels == "portable":
        by_logit = 2 * width if _is_compiled(config) else {2: 8, 4: 4}[width]  # eager code takes the softmax in fp32
    by_weight = 4
    if config.train.fp8:  # the gradient in fp8 too, and the weight in fp8 both ways round
        by_logit += 1
        by_weight += 2
    return model.vocab_size * (by_weight * model.hidden_size + min(work.tokens, TILE["cuda"]) * by_logit)


def _gathered_weights(work: Work) -> int:
    """Bytes that ZeRO-3 holds only during a pass: the head, and what is fetched ahead."""
    train = work.config.train
    if train.zero_stage < 3 or work.ranks_per_copy == 1:
        return 0
    if not train.activation_checkpointing:  # the saved activations refer to every gathered weight
        return work.values * work.width
    limits = deepspeed_config(work.config, work.layout.rows)["zero_optimization"]
    ahead = limits["stage3_max_live_parameters"] + limits["stage3_prefetch_bucket_size"]
    return (work.table_values + ahead) * work.width
