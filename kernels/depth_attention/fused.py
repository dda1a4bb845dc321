"""Depth attention in Triton: one program for a token and a key/value head, with all of its depth in one tile.

The query heads that share the keys form one side of a small matrix product, so keys and values are read once.
Scores are laid out depth by heads, which lets every product be taken without transposing another's result.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longcarry.kernels.common.triton_math import dot, dot_block, exp, launch, tanh


@triton.jit
def _head_cells(R: tl.constexpr, D: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Offsets and mask of this program's queries, width by heads."""
    head, column = tl.arange(0, HEADS)[None, :], tl.arange(0, WIDTH)[:, None]
    return (tl.program_id(0).to(tl.int64) * R + head) * D + column, (head < R) & (column < D)


@triton.jit
def _depth_cells(
    L: tl.int32, G: tl.constexpr, D: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Offsets and mask of this program's keys, depth by width. Its values lie G × D further on."""
    layer, column = tl.arange(0, DEPTH)[:, None], tl.arange(0, WIDTH)[None, :]
    head = 2 * (layer.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) - tl.program_id(0) % G
    return head * D + column, (layer < L) & (column < D)


@triton.jit
def _softmax(
    keys: tl.tensor, queries: tl.tensor, L: tl.int32, SCALE: tl.constexpr, CAP: tl.constexpr, DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weights, and the slope of the capped scores against q·k."""
    scores = dot(keys, queries) * SCALE
    slope = tl.full(scores.shape, SCALE, tl.float32)
    if CAP is not None:
        squashed = tanh(scores * (1 / CAP))
        scores = CAP * squashed
        slope *= 1 - squashed * squashed
    scores = tl.where(tl.arange(0, DEPTH)[:, None] < L, scores, float("-inf"))
    weights = exp(scores - tl.max(scores, 0, keep_dims=True))
    return weights * (1 / tl.sum(weights, 0, keep_dims=True)), slope


@triton.jit(do_not_specialize=["L"])
def depth_forward(
    q: tl.tensor, kv: tl.tensor, out: tl.tensor,
    L: tl.int32, G: tl.constexpr, R: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    DEPTH: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    head_at, in_heads = _head_cells(R, D, HEADS, WIDTH)
    depth_at, in_depth = _depth_cells(L, G, D, DEPTH, WIDTH)
    keys, values = tl.load(kv + depth_at, in_depth, 0.0), tl.load(kv + G * D + depth_at, in_depth, 0.0)
    weights, _ = _softmax(keys, tl.load(q + head_at, in_heads, 0.0), L, SCALE, CAP, DEPTH)
    tl.store(out + head_at, dot(tl.trans(values), weights.to(values.dtype)), in_heads)


@triton.jit(do_not_specialize=["L"])
def depth_backward(
    q: tl.tensor, kv: tl.tensor, d_out: tl.tensor, d_q: tl.tensor, d_kv: tl.tensor,
    L: tl.int32, G: tl.constexpr, R: tl.constexpr, D: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    DEPTH: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    head_at, in_heads = _head_cells(R, D, HEADS, WIDTH)
    depth_at, in_depth = _depth_cells(L, G, D, DEPTH, WIDTH)
    queries, keys = tl.load(q + head_at, in_heads, 0.0), tl.load(kv + depth_at, in_depth, 0.0)
    weights, slope = _softmax(keys, queries, L, SCALE, CAP, DEPTH)
    grad = tl.load(d_out + head_at, in_heads, 0.0)
    tl.store(d_kv + G * D + depth_at, dot(weights.to(grad.dtype), tl.trans(grad)), in_depth)
    d_weights = dot(tl.load(kv + G * D + depth_at, in_depth, 0.0), grad)
    d_scores = (weights * (d_weights - tl.sum(weights * d_weights, 0, keep_dims=True)) * slope).to(keys.dtype)
    tl.store(d_kv + depth_at, dot(d_scores, tl.trans(queries)), in_depth)
    tl.store(d_q + head_at, dot(tl.trans(keys), d_scores), in_heads)


def _launch(kernel: Any, inputs: list[Tensor], outputs: list[Tensor], softcap: float | None) -> None:
    q, kv = inputs[:2]
    depth, rows, length, _, groups, width = kv.shape
    members = q.shape[2] // groups
    blocks = dot_block(depth), dot_block(members), dot_block(width)
    warps = min(8, max(1, blocks[0] * blocks[2] * q.element_size() ** 2 // 8192))  # the fewest that do not spill
    packed = [tensor.contiguous() for tensor in inputs]
    grid, sizes = (rows * length * groups,), (depth, groups, members, width)
    launch(kernel, grid, *packed, *outputs, *sizes, width**-0.5, softcap, *blocks, num_warps=warps)


def _forward_output(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


@torch.library.custom_op("longcarry::depth_attention", mutates_args=())
def depth_attention(q: Tensor, kv: Tensor, softcap: float | None) -> Tensor:
    out = _forward_output(q)
    _launch(depth_forward, [q, kv], [out], softcap)
    return out


def _backward_outputs(inputs: list[Tensor], softcap: float | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:2]]


@torch.library.custom_op("longcarry::depth_attention_backward", mutates_args=())
def depth_attention_backward(inputs: list[Tensor], softcap: float | None) -> list[Tensor]:
    outputs = _backward_outputs(inputs, softcap)
    _launch(depth_backward, inputs, outputs, softcap)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.softcap = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return *depth_attention_backward([*ctx.saved_tensors, d_out], ctx.softcap), None


depth_attention.register_fake(_forward_output)
depth_attention_backward.register_fake(_backward_outputs)
depth_attention.register_autograd(_backward, setup_context=_save)
