"""The gated scan in Triton: one program for a row and a block of channels, walking tiles of tokens."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longcarry.kernels.triton_math import launch, tanh

TILE = 64
CHANNELS = 16


@triton.jit
def _compose(keep_a: tl.tensor, add_a: tl.tensor, keep_b: tl.tensor, add_b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    reset = keep_b == 0
    return tl.where(reset, 0.0, keep_a * keep_b), tl.where(reset, add_b, keep_b * add_a + add_b)


@triton.jit
def _scan_tile(keep: tl.tensor, add: tl.tensor, carry: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The tile's running values, entered with `carry`, and the last of them."""
    keep, add = tl.associative_scan((keep, add), 0, _compose)
    running = tl.where(keep == 0, add, keep * carry + add)
    return running, tl.sum(tl.where(tl.arange(0, TILE)[:, None] == TILE - 1, running, 0.0), 0, keep_dims=True)


@triton.jit
def _gate_logit(
    logits: tl.tensor, bias: tl.tensor, surprise: tl.tensor, weight: tl.tensor,
    token: tl.tensor, present: tl.tensor, channel: tl.tensor, C: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    logit = tl.load(logits + token * C + channel, present & (channel < C), 0.0).to(tl.float32)
    logit += tl.load(bias + channel, channel < C, 0.0)
    if surprise is not None:
        logit += tl.load(surprise + token, present, 0.0) * tl.load(weight + channel, channel < C, 0.0)
    return logit


@triton.jit
def _keep(logit: tl.tensor, starts: tl.tensor, token: tl.tensor, present: tl.tensor) -> tl.tensor:
    """1 - g; 0 at a start; 1 for padding, which so passes the state on."""
    return tl.where(present, tl.where(tl.load(starts + token, present, 0) != 0, 0.0, tl.sigmoid(-logit)), 1.0)


@triton.jit(do_not_specialize=["T"])
def scan_forward(
    logits: tl.tensor, values: tl.tensor, bias: tl.tensor, starts: tl.tensor, state: tl.tensor,
    surprise: tl.tensor, weight: tl.tensor, states: tl.tensor, last: tl.tensor,
    T: tl.int32, C: tl.constexpr, TILE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    carry = tl.load(state + row * C + channel, channel < C, 0.0)
    for begin in tl.range(0, T, TILE, num_stages=3):
        t = begin + tl.arange(0, TILE)[:, None]
        token, present = row * T + t, t < T
        at, inside = token * C + channel, present & (channel < C)
        logit = _gate_logit(logits, bias, surprise, weight, token, present, channel, C)
        add = tl.sigmoid(logit) * tanh(tl.load(values + at, inside, 0.0).to(tl.float32))
        running, carry = _scan_tile(_keep(logit, starts, token, present), tl.where(present, add, 0.0), carry, TILE)
        tl.store(states + at, running, inside)
    tl.store(last + row * C + channel, carry, channel < C)


@triton.jit(do_not_specialize=["T"])
def scan_backward(
    logits: tl.tensor, values: tl.tensor, bias: tl.tensor, starts: tl.tensor, state: tl.tensor,
    surprise: tl.tensor, weight: tl.tensor, states: tl.tensor, d_states: tl.tensor, d_last: tl.tensor,
    d_logits: tl.tensor, d_values: tl.tensor, d_bias: tl.tensor, d_state: tl.tensor,
    d_surprise: tl.tensor, d_weight: tl.tensor,
    T: tl.int32, C: tl.constexpr, TILE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    first = tl.load(state + row * C + channel, channel < C, 0.0)
    carry = tl.load(d_last + row * C + channel, channel < C, 0.0)
    bias_sum = tl.zeros((TILE, CHANNELS), tl.float32)
    weight_sum = tl.zeros((TILE, CHANNELS), tl.float32)
    # Tokens are loaded last to first, as `reverse=True` scans have given wrong results on GPUs.
    # The walk ends at t = -1, which is the incoming state.
    for done in tl.range(0, T + 1, TILE, num_stages=2):
        t = T - 1 - done - tl.arange(0, TILE)[:, None]
        token, present, has_next = row * T + t, t >= 0, (t >= -1) & (t + 1 < T)
        at, inside = token * C + channel, present & (channel < C)
        next_logit = _gate_logit(logits, bias, surprise, weight, token + 1, has_next, channel, C)
        direct = tl.load(d_states + at, inside, 0.0).to(tl.float32)
        total, carry = _scan_tile(_keep(next_logit, starts, token + 1, has_next), direct, carry, TILE)

        logit = _gate_logit(logits, bias, surprise, weight, token, present, channel, C)
        value = tanh(tl.load(values + at, inside, 0.0).to(tl.float32))
        before = tl.where(t == 0, first, tl.load(states + at - C, inside & (t > 0), 0.0).to(tl.float32))
        before = tl.where(tl.load(starts + token, present, 0) != 0, 0.0, before)
        written = tl.where(inside, total * tl.sigmoid(logit), 0.0)
        d_logit = written * tl.sigmoid(-logit) * (value - before)
        tl.store(d_logits + at, d_logit, inside)
        tl.store(d_values + at, written * (1 - value * value), inside)
        bias_sum += d_logit
        if surprise is not None:
            weight_sum += d_logit * tl.load(surprise + token, present, 0.0)
            share = tl.sum(d_logit * tl.load(weight + channel, channel < C, 0.0), 1, keep_dims=True)
            tl.store(d_surprise + (row * tl.num_programs(0) + tl.program_id(0)) * T + t, share, present)
    tl.store(d_state + row * C + channel, carry, channel < C)
    tl.store(d_bias + row * C + channel, tl.sum(bias_sum, 0, keep_dims=True), channel < C)
    tl.store(d_weight + row * C + channel, tl.sum(weight_sum, 0, keep_dims=True), channel < C)


def _launch(kernel: Any, inputs: list[Tensor | None], outputs: tuple[Tensor, ...]) -> None:
    rows, length, channels = outputs[0].shape
    packed = [None if tensor is None else tensor.contiguous() for tensor in inputs]
    launch(
        kernel,
        (triton.cdiv(channels, CHANNELS), rows),
        *packed,
        *outputs,
        length,
        channels,
        TILE,
        CHANNELS,
        num_warps=4,
    )


def _forward_outputs(logits: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return values.new_empty(values.shape), values.new_empty(values.shape[::2], dtype=torch.float32)


@torch.library.custom_op("longcarry::gated_scan", mutates_args=())
def gated_scan(
    logits: Tensor,
    values: Tensor,
    bias: Tensor,
    starts: Tensor,
    state: Tensor,
    surprise: Tensor | None,
    weight: Tensor | None,
) -> tuple[Tensor, Tensor]:
    outputs = _forward_outputs(logits, values)
    _launch(scan_forward, [logits, values, bias, starts, state, surprise, weight], outputs)
    return outputs


def _backward_outputs(inputs: list[Any]) -> list[Tensor]:
    """Bias and weight get one gradient a row, and surprise one a block of channels, so that no sum needs atomics."""
    logits, values, _, _, state, surprise, *_ = inputs
    rows, length, channels = logits.shape
    d_bias, d_state, d_weight = (state.new_empty(rows, channels) for _ in range(3))
    d_surprise = state.new_empty(rows, 0 if surprise is None else triton.cdiv(channels, CHANNELS), length)
    return [logits.new_empty(logits.shape), values.new_empty(values.shape), d_bias, d_state, d_surprise, d_weight]


@torch.library.custom_op("longcarry::gated_scan_backward", mutates_args=())
def gated_scan_backward(inputs: list[Tensor | None]) -> list[Tensor]:
    outputs = _backward_outputs(inputs)
    _launch(scan_backward, inputs, tuple(outputs))
    return outputs


def _save(ctx: Any, inputs: tuple[Tensor | None, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[0])


def _backward(ctx: Any, d_states: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
    d_logits, d_values, d_bias, d_state, d_surprise, d_weight = gated_scan_backward(
        [*ctx.saved_tensors, d_states, d_last]
    )
    of_surprise = (d_surprise.sum(1), d_weight.sum(0)) if d_surprise.shape[1] else (None, None)
    return d_logits, d_values, d_bias.sum(0), None, d_state, *of_surprise


gated_scan.register_fake(_forward_outputs)
gated_scan_backward.register_fake(_backward_outputs)
gated_scan.register_autograd(_backward, setup_context=_save)
