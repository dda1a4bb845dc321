"""The gated scan in Triton. It is parallel over time, so that even a single row fills the GPU.

A program is one warp. It steps through one tile of tokens, and each of its threads has channels of its own.

Each kernel is launched twice. The first launch has `entering=None`: it starts every tile from zero, and finds how much
of a state the tile keeps and what it adds. State passing then gives the state that enters each tile. The second launch
starts from those states, and writes the results.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longcarry.kernels.common.triton_math import exp, launch, reciprocal, tanh
from longcarry.kernels.common.triton_state_passing import pass_states

TILE = 32  # The tokens of one program.
CHANNELS = 256  # The channels of one program.


@triton.jit
def _locate(T: tl.int32, C: tl.constexpr, TILE: tl.constexpr, CHANNELS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's row, first token, number of tokens and channels, and its offsets into a [B, tiles, C] tensor."""
    tile = tl.program_id(0)
    tiles_per_row = tl.cdiv(T, TILE)
    begin = tile % tiles_per_row * TILE
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    row = (tile // tiles_per_row).to(tl.int64)
    count = tl.minimum(TILE, T - begin)
    tile_offsets = tile.to(tl.int64) * C + channel
    return row, begin, count, channel, tile_offsets


@triton.jit
def _load(tensor: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load in fp32. A tensor that is None reads as zeros."""
    if tensor is None:
        values = tl.zeros(offsets.shape, tl.float32)
    else:
        values = tl.load(tensor + offsets, mask, 0.0).to(tl.float32)
    return values


@triton.jit
def _gate(
    projected: tl.tensor, bias: tl.tensor, surprise: tl.tensor, weight: tl.tensor, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The gate g and 1 - g, from one exponential. The smaller is computed directly, so that it stays accurate."""
    logit = projected + bias
    if surprise is not None:
        logit += tl.load(surprise + token) * weight
    odds = exp(tl.abs(logit), -1)
    smaller = odds * reciprocal(1 + odds)
    gate = tl.where(logit < 0, smaller, 1 - smaller)
    keep = tl.where(logit < 0, 1 - smaller, smaller)
    return gate, keep


@triton.jit(do_not_specialize=["T"])
def scan_forward(
    inputs: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    surprise: tl.tensor,
    weight: tl.tensor,
    kept: tl.tensor,
    added: tl.tensor,
    entering: tl.tensor,
    states: tl.tensor,
    T: tl.int32,
    C: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row, begin, count, channel, tile_offsets = _locate(T, C, TILE, CHANNELS)
    mask = channel < C
    biases = _load(bias, channel, mask)
    weights = _load(weight, channel, mask)
    state = _load(entering, tile_offsets, mask)
    keep_product = tl.full((CHANNELS,), 1.0, tl.float32)
    for step in tl.range(0, count, num_stages=4):
        token = row * T + begin + step
        offsets = token * 2 * C + channel
        same_document = tl.load(starts + token) == 0
        gate, keep = _gate(_load(inputs, offsets, mask), biases, surprise, weights, token)
        state = tl.where(same_document, keep * state, 0.0) + gate * tanh(_load(inputs, offsets + C, mask))
        if entering is None:
            keep_product = tl.where(same_document, keep * keep_product, 0.0)
        else:
            tl.store(states + token * C + channel, state, mask)
    if entering is None:
        tl.store(kept + tile_offsets, keep_product, mask)
        tl.store(added + tile_offsets, state, mask)


@triton.jit(do_not_specialize=["T"])
def scan_backward(
    inputs: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    surprise: tl.tensor,
    weight: tl.tensor,
    state: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    kept: tl.tensor,
    added: tl.tensor,
    entering: tl.tensor,
    d_inputs: tl.tensor,
    d_bias: tl.tensor,
    d_surprise: tl.tensor,
    d_weight: tl.tensor,
    T: tl.int32,
    C: tl.constexpr,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The same recurrence, backwards in time. What enters a tile here is the gradient of its last state."""
    row, begin, count, channel, tile_offsets = _locate(T, C, TILE, CHANNELS)
    mask = channel < C
    biases = _load(bias, channel, mask)
    weights = _load(weight, channel, mask)
    d_state = _load(entering, tile_offsets, mask)
    keep_product = tl.full((CHANNELS,), 1.0, tl.float32)
    first_state = _load(state, row * C + channel, mask)
    d_bias_sum = tl.zeros((CHANNELS,), tl.float32)
    d_weight_sum = tl.zeros((CHANNELS,), tl.float32)
    for step in tl.range(0, count, num_stages=4):
        t = begin + count - 1 - step
        token = row * T + t
        offsets = token * 2 * C + channel
        same_document = tl.load(starts + token) == 0
        gate, keep = _gate(_load(inputs, offsets, mask), biases, surprise, weights, token)
        d_state += _load(d_states, token * C + channel, mask)
        if entering is None:
            keep_product = tl.where(same_document, keep * keep_product, 0.0)
        else:
            value = tanh(_load(inputs, offsets + C, mask))
            d_value = d_state * gate
            # At t = 0 no earlier state is stored, so the mask hides the whole load.
            previous = tl.where(
                t == 0, first_state, _load(states, (token - 1) * C + channel, channel < tl.where(t > 0, C, 0))
            )
            d_logit = d_value * keep * (value - tl.where(same_document, previous, 0.0))
            tl.store(d_inputs + offsets, d_logit, mask)
            tl.store(d_inputs + offsets + C, d_value * (1 - value * value), mask)
            d_bias_sum += d_logit
            if surprise is not None:
                d_weight_sum += d_logit * tl.load(surprise + token)
                tl.store(d_surprise + token * tl.num_programs(1) + tl.program_id(1), tl.sum(d_logit * weights))
        d_state = tl.where(same_document, keep * d_state, 0.0)
    if entering is None:
        tl.store(kept + tile_offsets, keep_product, mask)
        tl.store(added + tile_offsets, d_state, mask)
    else:
        tl.store(d_bias + tile_offsets, d_bias_sum, mask)
        tl.store(d_weight + tile_offsets, d_weight_sum, mask)


def _empty_per_tile(inputs: Tensor) -> Tensor:
    """A new [B, tiles, C] tensor in fp32."""
    rows, length, width = inputs.shape
    return inputs.new_empty(rows, (length + TILE - 1) // TILE, width // 2, dtype=torch.float32)


def _launch_twice(kernel: Any, tensors: list[Any], first: Tensor, last: Tensor, outputs: list[Tensor]) -> None:
    """Run the scan from the state `first`, and fill `last` and `outputs`. `tensors` are the kernel's inputs."""
    tensors = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    inputs = tensors[0]
    kept = _empty_per_tile(inputs)
    added = _empty_per_tile(inputs)
    entering = _empty_per_tile(inputs)
    rows, tiles, channels = kept.shape
    grid = (rows * tiles, triton.cdiv(channels, CHANNELS))
    sizes = (inputs.shape[1], channels, TILE, CHANNELS)
    launch(kernel, grid, *tensors, kept, added, None, *outputs, *sizes, num_warps=1)
    pass_states(kept, added, first.contiguous(), entering, last, backwards=kernel is scan_backward)
    launch(kernel, grid, *tensors, kept, added, entering, *outputs, *sizes, num_warps=1)


def _forward_outputs(inputs: Tensor, bias: Tensor, starts: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(*starts.shape, len(bias)), state.new_empty(state.shape)


@torch.library.custom_op("longcarry::gated_scan", mutates_args=())
def gated_scan(
    inputs: Tensor, bias: Tensor, starts: Tensor, state: Tensor, surprise: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    states, last = _forward_outputs(inputs, bias, starts, state)
    _launch_twice(scan_forward, [inputs, bias, starts, surprise, weight], state, last, [states])
    return states, last


def _backward_outputs(tensors: list[Any], d_last: Tensor) -> list[Tensor]:
    """Each program writes partial sums of its own, so that no sum needs atomics.

    The bias and the weight get one for each tile, and the surprise gets one for each block of channels.
    """
    inputs, bias, starts, surprise, *_ = tensors
    channel_blocks = 0 if surprise is None else (len(bias) + CHANNELS - 1) // CHANNELS
    d_inputs = inputs.new_empty(inputs.shape)
    d_bias = _empty_per_tile(inputs)
    d_surprise = bias.new_empty(*starts.shape, channel_blocks)
    d_weight = _empty_per_tile(inputs)
    d_state = d_last.new_empty(d_last.shape)
    return [d_inputs, d_bias, d_surprise, d_weight, d_state]


@torch.library.custom_op("longcarry::gated_scan_backward", mutates_args=())
def gated_scan_backward(tensors: list[Tensor | None], d_last: Tensor) -> list[Tensor]:
    outputs = _backward_outputs(tensors, d_last)
    *kernel_outputs, d_state = outputs
    _launch_twice(scan_backward, tensors, d_last, d_state, kernel_outputs)
    return outputs


def _save(ctx: Any, inputs: tuple[Tensor | None, ...], output: tuple[Tensor, Tensor]) -> None:
    projected, bias, starts, state, surprise, weight = inputs
    states, _ = output
    ctx.save_for_backward(projected, bias, starts, surprise, weight, state, states)


def _backward(ctx: Any, d_states: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
    d_inputs, d_bias, d_surprise, d_weight, d_state = gated_scan_backward([*ctx.saved_tensors, d_states], d_last)
    has_surprise = d_surprise.shape[2] > 0
    if not has_surprise:
        return d_inputs, d_bias.sum((0, 1)), None, d_state, None, None
    return d_inputs, d_bias.sum((0, 1)), None, d_state, d_surprise.sum(2), d_weight.sum((0, 1))


gated_scan.register_fake(_forward_outputs)
gated_scan_backward.register_fake(_backward_outputs)
gated_scan.register_autograd(_backward, setup_context=_save)
