"""Window attention on Triton. This file launches the kernels of triton_kernels.py."""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from longcarry.kernels.common.triton_math import dot_block, has_warp_groups, launch
from longcarry.kernels.window_attention import WindowAttention
from longcarry.kernels.window_attention.triton_kernels import (
    window_forward,
    window_key_value_gradients,
    window_query_gradients,
)


class Ranges(NamedTuple):
    first: Tensor  # [B, T]: the first key that each query sees
    ends: Tensor  # [B, W + T]: for each key, the first query that has left it behind, or T


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# For 16-bit heads of up to 64 values: the tiles of the forward pass, of the queries' gradient and of the keys'.
TILES = {
    "large": (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3), Tile(64, 128, 8, 2)),
    "small": (Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 2)),
}
KERNELS = (window_forward, window_query_gradients, window_key_value_gradients)
INTERPRETED = Tile(128, 64, 4, 1)  # The interpreter's time goes by the number of tiles.


def _tile(kernel: Any, q: Tensor, name: str) -> Tile:
    """Wider heads, fp32 and GPUs before Hopper take smaller tiles, which is what fits in registers."""
    if triton.knobs.runtime.interpret:
        return INTERPRETED
    if q.itemsize > 2:
        return Tile(16, 16, 8, 1)
    tile = TILES[name][KERNELS.index(kernel)]
    is_wide = q.shape[3] > 64
    if kernel is not window_key_value_gradients:
        return tile._replace(keys=32, stages=2) if is_wide else tile
    if is_wide:
        return Tile(32, 128 if has_warp_groups(q) else 64, 8, 2)
    return tile if has_warp_groups(q) else tile._replace(queries=32)


def _launch(kernel: Any, tiles: str, softcap: float | None, q: Tensor, k: Tensor, *tensors: Tensor) -> None:
    rows, length, heads, head_dim = q.shape
    _, key_count, groups, _ = k.shape
    tile = _tile(kernel, q, tiles)
    if kernel is window_key_value_gradients:
        grid = (triton.cdiv(key_count, tile.keys) * groups, rows)
    else:
        grid = (triton.cdiv(length, tile.queries) * heads, rows)
    sizes = (length, key_count - length, heads, groups, head_dim)
    blocks = (dot_block(head_dim), tile.queries, tile.keys)
    # Unless it is given a limit of registers, ptxas may pick a lower one, and spill to meet it.
    registers = None if q.itemsize == 2 and has_warp_groups(q) else 255
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": registers}
    launch(kernel, grid, q, k, *tensors, *sizes, head_dim**-0.5, softcap, *blocks, **options)


def _forward_outputs(q: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    rows, length, heads, _ = q.shape
    return q.new_empty(q.shape), q.new_empty(rows, heads, length, dtype=torch.float32)


@torch.library.custom_op("longcarry::triton_window_attention", mutates_args=())
def forward(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, ends: Tensor, softcap: float | None, tiles: str
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp as [B, H, T]."""
    out, lse = _forward_outputs(q)
    q, k, v, first = (tensor.contiguous() for tensor in (q, k, v, first))
    _launch(window_forward, tiles, softcap, q, k, v, first, out, lse)
    return out, lse


def _backward_outputs(inputs: list[Tensor], softcap: float | None, tiles: str) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs[:3]]


@torch.library.custom_op("longcarry::triton_window_attention_backward", mutates_args=())
def backward(inputs: list[Tensor], softcap: float | None, tiles: str) -> list[Tensor]:
    q, k, v, first, ends, out, lse, d_out, d_lse = (tensor.contiguous() for tensor in inputs)
    d_q, d_k, d_v = _backward_outputs(inputs, softcap, tiles)
    delta = torch.empty_like(lse)  # What the softmax subtracts from the gradient of each of a query's weights.
    _launch(window_query_gradients, tiles, softcap, q, k, v, first, out, lse, d_out, d_lse, d_q, delta)
    _launch(window_key_value_gradients, tiles, softcap, q, k, v, ends, lse, d_out, delta, d_k, d_v)
    return [d_q, d_k, d_v]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, softcap, tiles = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.softcap = softcap
    ctx.tiles = tiles


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    d_q, d_k, d_v = backward([*ctx.saved_tensors, d_out, d_lse], ctx.softcap, ctx.tiles)
    return d_q, d_k, d_v, None, None, None, None


forward.register_fake(_forward_outputs)
backward.register_fake(_backward_outputs)
forward.register_autograd(_backward, setup_context=_save)


def ranges(first: Tensor, carried: int) -> Ranges:
    rows, length = first.shape
    first = first.int().contiguous()
    keys = torch.arange(carried + length, dtype=torch.int32, device=first.device).repeat(rows, 1)
    return Ranges(first, torch.searchsorted(first, keys, right=True, out_int32=True))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Ranges, softcap: float | None, tiles: str) -> tuple[Tensor, Tensor]:
    out, lse = forward(q, k, v, mask.first, mask.ends, softcap, tiles)
    return out, lse.mT


def with_tiles(name: str) -> WindowAttention:
    return WindowAttention(ranges, partial(attend, tiles=name))


window_attention = with_tiles("large")
