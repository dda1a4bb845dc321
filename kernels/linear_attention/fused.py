"""Linear attention on Triton: sums by tile, a walk that carries them, then outputs by tile."""

from typing import Any

import torch
import triton
from torch import Tensor

from longcarry.kernels.common.triton_math import dot_block, has_warp_groups, launch
from longcarry.kernels.common.triton_state_passing import carry
from longcarry.kernels.linear_attention import triton_kernels as tiles


def _tile(q: Tensor) -> int:
    """Tokens in a tile: the most at which no kernel spills registers."""
    if q.element_size() > 2 or q.shape[3] > 64:
        return 16
    return 64 if has_warp_groups(q) else 32


def _by_tile(kernel: Any, q: Tensor, k: Tensor, *tensors: Tensor) -> None:
    rows, length, heads, width = q.shape
    groups, tile = k.shape[2], _tile(q)
    grid, sizes = (rows * triton.cdiv(length, tile), groups), (length, groups, heads // groups, width)
    # With no limit of registers named, ptxas picks a lower one for 16-bit inputs, and spills to meet it.
    registers = 255 if q.element_size() == 2 else None
    # Eight warps: 64-token tiles on four have been miscompiled on Hopper.
    launch(kernel, grid, *tensors, *sizes, dot_block(width), tile, num_warps=8, num_stages=2, maxnreg=registers)


def _forward_outputs(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, sums: Tensor) -> list[Tensor]:
    rows, count = q.shape[0], (q.shape[1] + _tile(q) - 1) // _tile(q)
    before, kept = sums.new_empty(rows, count, *sums.shape[1:]), sums.new_empty(rows, count)
    return [q.new_empty(q.shape), sums.new_empty(sums.shape), before, kept, sums.new_empty(q.shape[:3])]


@torch.library.custom_op("longcarry::linear_attention", mutates_args=())
def forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, sums: Tensor) -> list[Tensor]:
    q, k, v, starts, sums = (tensor.contiguous() for tensor in (q, k, v, starts, sums))
    out, last, before, kept, denominators = outputs = _forward_outputs(q, k, v, starts, sums)
    added = torch.empty_like(before)
    _by_tile(tiles.tile_sums, q, k, k, v, starts, added, kept)
    carry(kept, added, sums, before, last, backwards=False)
    _by_tile(tiles.tile_outputs, q, k, q, k, v, starts, before, out, denominators)
    return outputs


def _backward_outputs(inputs: list[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (*inputs[:3], inputs[-1])]


@torch.library.custom_op("longcarry::linear_attention_backward", mutates_args=())
def backward(inputs: list[Tensor]) -> list[Tensor]:
    q, k, v, starts, before, kept, denominators, d_out, d_last = (tensor.contiguous() for tensor in inputs)
    d_q, d_k, d_v, d_sums = outputs = _backward_outputs(inputs)
    d_denominators, d_before, d_after = (torch.empty_like(tensor) for tensor in (denominators, before, before))
    given = (q, k, v, starts)
    _by_tile(tiles.denominator_gradients, q, k, *given, before, denominators, d_out, d_denominators)
    _by_tile(tiles.query_gradients, q, k, *given, before, denominators, d_out, d_denominators, d_q, d_before)
    carry(kept, d_before, d_last, d_after, d_sums, backwards=True)
    _by_tile(tiles.key_value_gradients, q, k, *given, denominators, d_out, d_denominators, d_after, d_k, d_v)
    return outputs


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[2:])
    ctx.save_for_backward(*inputs[:4], *output[2:])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    d_q, d_k, d_v, d_sums = backward([*ctx.saved_tensors, *grads[:2]])
    return d_q, d_k, d_v, None, d_sums


forward.register_fake(_forward_outputs)
backward.register_fake(_backward_outputs)
forward.register_autograd(_backward, setup_context=_save)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    out, last, *_ = forward(q, k, v, starts, sums)
    return out, last
