"""The gated scan in Triton, split over time so that even one row fills the chip.

A program is one warp that walks a tile of tokens, each thread with channels of its own.
Each kernel runs twice: from zero, to find what its tile keeps and adds, and then from the state that enters the tile.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longcarry.kernels.common.triton_math import exp, launch, reciprocal, tanh
from longcarry.kernels.common.triton_state_passing import carry

TILE = 32
CHANNELS = 256


@triton.jit
def _locate(T: tl.int32, C: tl.constexpr, TILE: tl.constexpr, CHANNELS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's row, its first t and its number of tokens, its channels, and their place among all tiles'."""
    tile, tiles = tl.program_id(0), tl.cdiv(T, TILE)
    begin, channel = tile % tiles * TILE, tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    return (tile // tiles).to(tl.int64), begin, tl.minimum(TILE, T - begin), channel, tile.to(tl.int64) * C + channel


@triton.jit
def _load(tensor: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """In fp32. A tensor that is None holds zeros."""
    return tl.zeros(at.shape, tl.float32) if tensor is None else tl.load(tensor + at, inside, 0.0).to(tl.float32)


@triton.jit
def _gate(
    raw: tl.tensor, bias: tl.tensor, surprise: tl.tensor, weight: tl.tensor, token: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """g and 1 - g, each accurate where it is small, from one exponential."""
    logit = raw + bias
    if surprise is not None:
        logit += tl.load(surprise + token) * weight
    odds = exp(tl.abs(logit), -1)
    small = odds * reciprocal(1 + odds)
    return tl.where(logit < 0, small, 1 - small), tl.where(logit < 0, 1 - small, small)


@triton.jit(do_not_specialize=["T"])
def scan_forward(
    inputs: tl.tensor, bias: tl.tensor, starts: tl.tensor, surprise: tl.tensor, weight: tl.tensor,
    kept: tl.tensor, added: tl.tensor, entering: tl.tensor, states: tl.tensor,
    T: tl.int32, C: tl.constexpr, TILE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    row, begin, count, channel, of_tile = _locate(T, C, TILE, CHANNELS)
    inside = channel < C
    biases, weights = _load(bias, channel, inside), _load(weight, channel, inside)
    state, product = _load(entering, of_tile, inside), tl.full((CHANNELS,), 1.0, tl.float32)
    for step in tl.range(0, count, num_stages=4):
        token = row * T + begin + step
        at, goes_on = token * 2 * C + channel, tl.load(starts + token) == 0
        gate, keep = _gate(_load(inputs, at, inside), biases, surprise, weights, token)
        state = tl.where(goes_on, keep * state, 0.0) + gate * tanh(_load(inputs, at + C, inside))
        if entering is None:
            product = tl.where(goes_on, keep * product, 0.0)
        else:
            tl.store(states + token * C + channel, state, inside)
    if entering is None:
        tl.store(kept + of_tile, product, inside)
        tl.store(added + of_tile, state, inside)


@triton.jit(do_not_specialize=["T"])
def scan_backward(
    inputs: tl.tensor, bias: tl.tensor, starts: tl.tensor, surprise: tl.tensor, weight: tl.tensor,
    state: tl.tensor, states: tl.tensor, d_states: tl.tensor, kept: tl.tensor, added: tl.tensor, entering: tl.tensor,
    d_inputs: tl.tensor, d_bias: tl.tensor, d_surprise: tl.tensor, d_weight: tl.tensor,
    T: tl.int32, C: tl.constexpr, TILE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    row, begin, count, channel, of_tile = _locate(T, C, TILE, CHANNELS)
    inside = channel < C
    biases, weights = _load(bias, channel, inside), _load(weight, channel, inside)
    total, product = _load(entering, of_tile, inside), tl.full((CHANNELS,), 1.0, tl.float32)
    first = _load(state, row * C + channel, inside)
    bias_sum, weight_sum = tl.zeros((CHANNELS,), tl.float32), tl.zeros((CHANNELS,), tl.float32)
    for step in tl.range(0, count, num_stages=4):
        t = begin + count - 1 - step
        token = row * T + t
        at, goes_on = token * 2 * C + channel, tl.load(starts + token) == 0
        gate, keep = _gate(_load(inputs, at, inside), biases, surprise, weights, token)
        total += _load(d_states, token * C + channel, inside)
        if entering is None:
            product = tl.where(goes_on, keep * product, 0.0)
        else:
            value, written = tanh(_load(inputs, at + C, inside)), total * gate
            before = tl.where(t == 0, first, _load(states, (token - 1) * C + channel, channel < tl.where(t > 0, C, 0)))
            d_logit = written * keep * (value - tl.where(goes_on, before, 0.0))
            tl.store(d_inputs + at, d_logit, inside)
            tl.store(d_inputs + at + C, written * (1 - value * value), inside)
            bias_sum += d_logit
            if surprise is not None:
                weight_sum += d_logit * tl.load(surprise + token)
                tl.store(d_surprise + token * tl.num_programs(1) + tl.program_id(1), tl.sum(d_logit * weights))
        total = tl.where(goes_on, keep * total, 0.0)
    if entering is None:
        tl.store(kept + of_tile, product, inside)
        tl.store(added + of_tile, total, inside)
    else:
        tl.store(d_bias + of_tile, bias_sum, inside)
        tl.store(d_weight + of_tile, weight_sum, inside)


def _by_tile(inputs: Tensor) -> Tensor:
    rows, length, width = inputs.shape
    return inputs.new_empty(rows, (length + TILE - 1) // TILE, width // 2, dtype=torch.float32)


def _walk_twice(kernel: Any, given: list[Any], first: Tensor, last: Tensor, outputs: list[Tensor]) -> None:
    given = [None if tensor is None else tensor.contiguous() for tensor in given]
    kept, added, entering = (_by_tile(given[0]) for _ in range(3))
    (rows, tiles, channels), length = kept.shape, given[0].shape[1]
    grid, sizes = (rows * tiles, triton.cdiv(channels, CHANNELS)), (length, channels, TILE, CHANNELS)
    launch(kernel, grid, *given, kept, added, None, *outputs, *sizes, num_warps=1)
    carry(kept, added, first.contiguous(), entering, last, backwards=kernel is scan_backward)
    launch(kernel, grid, *given, kept, added, entering, *outputs, *sizes, num_warps=1)


def _forward_outputs(inputs: Tensor, bias: Tensor, starts: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(*starts.shape, len(bias)), state.new_empty(state.shape)


@torch.library.custom_op("longcarry::gated_scan", mutates_args=())
def gated_scan(
    inputs: Tensor, bias: Tensor, starts: Tensor, state: Tensor, surprise: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    states, last = _forward_outputs(inputs, bias, starts, state)
    _walk_twice(scan_forward, [inputs, bias, starts, surprise, weight], state, last, [states])
    return states, last


def _backward_outputs(given: list[Any], d_last: Tensor) -> list[Tensor]:
    """Bias and weight get one gradient a tile, and surprise one a block of channels, so that no sum needs atomics."""
    inputs, bias, starts, surprise, *_ = given
    d_surprise = bias.new_empty(*starts.shape, 0 if surprise is None else (len(bias) + CHANNELS - 1) // CHANNELS)
    d_inputs, d_state = (x.new_empty(x.shape) for x in (inputs, d_last))
    return [d_inputs, _by_tile(inputs), d_surprise, _by_tile(inputs), d_state]


@torch.library.custom_op("longcarry::gated_scan_backward", mutates_args=())
def gated_scan_backward(given: list[Tensor | None], d_last: Tensor) -> list[Tensor]:
    outputs = _backward_outputs(given, d_last)
    _walk_twice(scan_backward, given, d_last, outputs[-1], outputs[:-1])
    return outputs


def _save(ctx: Any, inputs: tuple[Tensor | None, ...], output: tuple[Tensor, Tensor]) -> None:
    projected, bias, starts, state, surprise, weight = inputs
    ctx.save_for_backward(projected, bias, starts, surprise, weight, state, output[0])


def _backward(ctx: Any, d_states: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
    d_inputs, d_bias, d_surprise, d_weight, d_state = gated_scan_backward([*ctx.saved_tensors, d_states], d_last)
    of_surprise = (d_surprise.sum(2), d_weight.sum((0, 1))) if d_surprise.shape[2] else (None, None)
    return d_inputs, d_bias.sum((0, 1)), None, d_state, *of_surprise


gated_scan.register_fake(_forward_outputs)
gated_scan_backward.register_fake(_backward_outputs)
gated_scan.register_autograd(_backward, setup_context=_save)
