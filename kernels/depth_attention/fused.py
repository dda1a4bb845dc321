"""Depth attention in Triton. A program takes one token and one key/value head, with all its layers in one tile.

The R = H / G query heads that share the keys form one side of a small matrix product, so keys and values are read once.
Scores are laid out as [layers, heads], so that no product needs the transposed result of another.

BLOCK_L, BLOCK_R and BLOCK_D are L, R and D, rounded up to sizes that `tl.dot` accepts.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from longcarry.kernels.common.triton_math import dot, dot_block, exp, launch, tanh


@triton.jit
def _query_offsets(
    R: tl.constexpr, D: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The offsets and the mask of this program's queries, as [BLOCK_D, BLOCK_R]."""
    head = tl.arange(0, BLOCK_R)[None, :]
    column = tl.arange(0, BLOCK_D)[:, None]
    offsets = (tl.program_id(0).to(tl.int64) * R + head) * D + column
    return offsets, (head < R) & (column < D)


@triton.jit
def _key_offsets(
    L: tl.int32, G: tl.constexpr, D: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The offsets and the mask of this program's keys, as [BLOCK_L, BLOCK_D]. Its values lie G × D further on."""
    layer = tl.arange(0, BLOCK_L)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    # Program p has token p // G and head p % G. A token has 2 G vectors in a layer, so its key is vector 2 p - p % G.
    vector = 2 * (layer.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) - tl.program_id(0) % G
    return vector * D + column, (layer < L) & (column < D)


@triton.jit
def _softmax(
    keys: tl.tensor, queries: tl.tensor, L: tl.int32, SCALE: tl.constexpr, CAP: tl.constexpr, BLOCK_L: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The attention weights, and the derivative of the scaled and capped scores with respect to q·k."""
    scores = dot(keys, queries) * SCALE
    slope = tl.full(scores.shape, SCALE, tl.float32)
    if CAP is not None:
        squashed = tanh(scores * (1 / CAP))
        scores = CAP * squashed
        slope *= 1 - squashed * squashed
    scores = tl.where(tl.arange(0, BLOCK_L)[:, None] < L, scores, float("-inf"))
    weights = exp(scores - tl.max(scores, 0, keep_dims=True))
    return weights * (1 / tl.sum(weights, 0, keep_dims=True)), slope


@triton.jit(do_not_specialize=["L"])
def depth_forward(
    q: tl.tensor,
    kv: tl.tensor,
    out: tl.tensor,
    L: tl.int32,
    G: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    q_offsets, q_mask = _query_offsets(R, D, BLOCK_R, BLOCK_D)
    k_offsets, k_mask = _key_offsets(L, G, D, BLOCK_L, BLOCK_D)
    keys = tl.load(kv + k_offsets, k_mask, 0.0)
    values = tl.load(kv + G * D + k_offsets, k_mask, 0.0)
    queries = tl.load(q + q_offsets, q_mask, 0.0)
    weights, _ = _softmax(keys, queries, L, SCALE, CAP, BLOCK_L)
    tl.store(out + q_offsets, dot(tl.trans(values), weights.to(values.dtype)), q_mask)


@triton.jit(do_not_specialize=["L"])
def depth_backward(
    q: tl.tensor,
    kv: tl.tensor,
    d_out: tl.tensor,
    d_q: tl.tensor,
    d_kv: tl.tensor,
    L: tl.int32,
    G: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    q_offsets, q_mask = _query_offsets(R, D, BLOCK_R, BLOCK_D)
    k_offsets, k_mask = _key_offsets(L, G, D, BLOCK_L, BLOCK_D)
    queries = tl.load(q + q_offsets, q_mask, 0.0)
    keys = tl.load(kv + k_offsets, k_mask, 0.0)
    weights, slope = _softmax(keys, queries, L, SCALE, CAP, BLOCK_L)
    grad = tl.load(d_out + q_offsets, q_mask, 0.0)
    tl.store(d_kv + G * D + k_offsets, dot(weights.to(grad.dtype), tl.trans(grad)), k_mask)
    values = tl.load(kv + G * D + k_offsets, k_mask, 0.0)
    d_weights = dot(values, grad)
    d_scores = (weights * (d_weights - tl.sum(weights * d_weights, 0, keep_dims=True)) * slope).to(keys.dtype)
    tl.store(d_kv + k_offsets, dot(d_scores, tl.trans(queries)), k_mask)
    tl.store(d_q + q_offsets, dot(tl.trans(keys), d_scores), q_mask)


def _launch(kernel: Any, inputs: list[Tensor], outputs: list[Tensor], softcap: float | None) -> None:
    q, kv = inputs[:2]
    layers, rows, length, _, groups, head_dim = kv.shape
    heads_per_group = q.shape[2] // groups
    block_l = dot_block(layers)
    block_d = dot_block(head_dim)
    # These are the fewest warps among which the tile fits in registers, without a spill.
    warps = min(8, max(1, block_l * block_d * q.element_size() ** 2 // 8192))
    inputs = [tensor.contiguous() for tensor in inputs]
    grid = (rows * length * groups,)
    sizes = (layers, groups, heads_per_group, head_dim)
    blocks = (block_l, dot_block(heads_per_group), block_d)
    launch(kernel, grid, *inputs, *outputs, *sizes, head_dim**-0.5, softcap, *blocks, num_warps=warps)


def _forward_output(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


@torch.library.custom_op("longcarry::depth_attention", mutates_args=())
def depth_attention(q: Tensor, kv: Tensor, softcap: float | None) -> Tensor:
    out = _forward_output(q)
    _launch(depth_forward, [q, kv], [out], softcap)
    return out


def _backward_outputs(inputs: list[Tensor], softcap: float | None) -> list[Tensor]:
    q, kv, _ = inputs
    return [q.new_empty(q.shape), kv.new_empty(kv.shape)]


@torch.library.custom_op("longcarry::depth_attention_backward", mutates_args=())
def depth_attention_backward(inputs: list[Tensor], softcap: float | None) -> list[Tensor]:
    """From q, kv and the output's gradient, the gradients of q and kv."""
    outputs = _backward_outputs(inputs, softcap)
    _launch(depth_backward, inputs, outputs, softcap)
    return outputs


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, kv, softcap = inputs
    ctx.save_for_backward(q, kv)
    ctx.softcap = softcap


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    d_q, d_kv = depth_attention_backward([*ctx.saved_tensors, d_out], ctx.softcap)
    return d_q, d_kv, None


depth_attention.register_fake(_forward_output)
depth_attention_backward.register_fake(_backward_outputs)
depth_attention.register_autograd(_backward, setup_context=_save)
