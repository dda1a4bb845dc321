"""Linear attention on Triton, in chunkwise form. This file launches the kernels of triton_kernels.py.

The forward pass sums each tile of tokens, passes the sums from tile to tile, and then computes each tile's outputs.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from longcarry.kernels.common.triton_math import dot_block, has_warp_groups, launch
from longcarry.kernels.common.triton_state_passing import pass_states
from longcarry.kernels.linear_attention.triton_kernels import (
    denominator_gradients,
    key_value_gradients,
    query_gradients,
    tile_outputs,
    tile_sums,
)


def _tile_size(q: Tensor) -> int:
    """The number of tokens in a tile. It is the largest at which no kernel spills registers."""
    if q.element_size() > 2 or q.shape[3] > 64:
        return 16
    return 64 if has_warp_groups(q) else 32


def _launch(kernel: Any, q: Tensor, groups: int, *tensors: Tensor) -> None:
    """Launch one program for each tile and key/value head. `q` only gives the sizes, and the kernel gets `tensors`."""
    rows, length, heads, head_dim = q.shape
    tile = _tile_size(q)
    grid = (rows * triton.cdiv(length, tile), groups)
    sizes = (length, groups, heads // groups, head_dim, dot_block(head_dim), tile)
    # Unless it is given a limit of registers, ptxas picks a lower one for 16-bit inputs, and spills to meet it.
    registers = 255 if q.element_size() == 2 else None
    # There are eight warps, because tiles of 64 tokens on four warps have been miscompiled on Hopper.
    launch(kernel, grid, *tensors, *sizes, num_warps=8, num_stages=2, maxnreg=registers)


def _forward_outputs(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, sums: Tensor) -> list[Tensor]:
    """The operation's two outputs, and then three tensors that the backward pass needs."""
    rows, length, heads, _ = q.shape
    tile = _tile_size(q)
    tiles = (length + tile - 1) // tile
    out = q.new_empty(q.shape)
    last = sums.new_empty(sums.shape)
    entering = sums.new_empty(rows, tiles, *sums.shape[1:])
    kept = sums.new_empty(rows, tiles)
    denominators = sums.new_empty(rows, length, heads)
    return [out, last, entering, kept, denominators]


@torch.library.custom_op("longcarry::linear_attention", mutates_args=())
def forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, sums: Tensor) -> list[Tensor]:
    q, k, v, starts, sums = (tensor.contiguous() for tensor in (q, k, v, starts, sums))
    groups = k.shape[2]
    outputs = _forward_outputs(q, k, v, starts, sums)
    out, last, entering, kept, denominators = outputs
    added = torch.empty_like(entering)
    _launch(tile_sums, q, groups, k, v, starts, added, kept)
    pass_states(kept, added, sums, entering, last, backwards=False)
    _launch(tile_outputs, q, groups, q, k, v, starts, entering, out, denominators)
    return outputs


def _backward_outputs(inputs: list[Tensor]) -> list[Tensor]:
    q, k, v, *_, d_last = inputs
    return [tensor.new_empty(tensor.shape) for tensor in (q, k, v, d_last)]


@torch.library.custom_op("longcarry::linear_attention_backward", mutates_args=())
def backward(inputs: list[Tensor]) -> list[Tensor]:
    q, k, v, starts, entering, kept, denominators, d_out, d_last = (tensor.contiguous() for tensor in inputs)
    groups = k.shape[2]
    outputs = _backward_outputs(inputs)
    d_q, d_k, d_v, d_sums = outputs
    d_denominators = torch.empty_like(denominators)
    d_entering = torch.empty_like(entering)  # What a tile's own queries send to the sums that entered it.
    d_leaving = torch.empty_like(entering)  # What all later tokens send to the sums that leave a tile.
    common = (q, k, v, starts)
    _launch(denominator_gradients, q, groups, *common, entering, denominators, d_out, d_denominators)
    _launch(query_gradients, q, groups, *common, entering, denominators, d_out, d_denominators, d_q, d_entering)
    pass_states(kept, d_entering, d_last, d_leaving, d_sums, backwards=True)
    _launch(key_value_gradients, q, groups, *common, denominators, d_out, d_denominators, d_leaving, d_k, d_v)
    return outputs


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: list[Tensor]) -> None:
    q, k, v, starts, _ = inputs
    _, _, entering, kept, denominators = output
    ctx.mark_non_differentiable(entering, kept, denominators)
    ctx.save_for_backward(q, k, v, starts, entering, kept, denominators)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    d_out, d_last, *_ = grads
    d_q, d_k, d_v, d_sums = backward([*ctx.saved_tensors, d_out, d_last])
    return d_q, d_k, d_v, None, d_sums


forward.register_fake(_forward_outputs)
backward.register_fake(_backward_outputs)
forward.register_autograd(_backward, setup_context=_save)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    out, last, *_ = forward(q, k, v, starts, sums)
    return out, last
