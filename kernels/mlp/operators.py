"""The launches of triton_kernels.py, as operators that torch.compile can call."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from longcarry.kernels.common.fp8 import GRADIENTS
from longcarry.kernels.common.triton_math import launch, multiprocessors
from longcarry.kernels.mlp import least_gate
from longcarry.kernels.mlp.triton_kernels import swiglu_backward, swiglu_forward


class Tile(NamedTuple):
    tokens: int
    columns: int
    depth_bytes: int  # of a row of each factor, in one turn of the loop
    warps: int
    stages: int
    programs: int  # on one multiprocessor; with two, one's epilogue overlaps the other's products


FORWARD_TILES = {"large": Tile(128, 128, 128, 8, 4, 1), "small": Tile(128, 64, 64, 4, 5, 2)}
BACKWARD_TILES = {"large": Tile(128, 128, 128, 8, 4, 1), "small": Tile(64, 128, 128, 4, 3, 2)}


def _blocks(tensor: Tensor, *block: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, list(block))


def _launch(kernel: Any, tile: Tile, left: Tensor, inner: int, tensors: list[Any], *constants: float) -> None:
    count, width = left.shape
    depth = tile.depth_bytes // left.itemsize
    tiles = triton.cdiv(count, tile.tokens) * triton.cdiv(inner, tile.columns)
    grid = (min(tiles, tile.programs * multiprocessors(left)),)
    sizes = (count, width, inner, tile.tokens, tile.columns, depth)
    first = _blocks(left.contiguous(), tile.tokens, depth)
    launch(kernel, grid, first, *tensors, *sizes, *constants, num_warps=tile.warps, num_stages=tile.stages)


def _forward_outputs(
    x: Tensor, W_both: Tensor, units: Tensor | None, dtype: torch.dtype, tile_name: str
) -> list[Tensor]:
    return [x.new_empty(x.shape[0], W_both.shape[1], dtype=dtype) for _ in range(2)]


@torch.library.custom_op("longcarry::swiglu", mutates_args=())
def gate_and_hidden(
    x: Tensor, W_both: Tensor, units: Tensor | None, dtype: torch.dtype, tile_name: str
) -> list[Tensor]:
    """`W_both` is [2, I, D]: W_gate and W_up."""
    tile = FORWARD_TILES[tile_name]
    outputs = _forward_outputs(x, W_both, units, dtype, tile_name)
    depth = tile.depth_bytes // x.itemsize
    weights = _blocks(W_both.contiguous(), 2, tile.columns, depth)
    results = [_blocks(output, tile.tokens, tile.columns) for output in outputs]
    _launch(swiglu_forward, tile, x, W_both.shape[1], [weights, *results, units], least_gate(dtype))
    return outputs


def _backward_outputs(
    d_out: Tensor, W_down: Tensor, gate: Tensor, hidden: Tensor, unit: Tensor | None, tile_name: str
) -> list[Tensor]:
    count, inner = gate.shape
    if unit is None:
        return [gate.new_empty(count, 2 * inner)]
    return [gate.new_empty(count, 2 * inner, dtype=GRADIENTS), gate.new_empty(2 * inner, count, dtype=GRADIENTS)]


@torch.library.custom_op("longcarry::swiglu_backward", mutates_args=())
def gate_and_up_gradients(
    d_out: Tensor, W_down: Tensor, gate: Tensor, hidden: Tensor, unit: Tensor | None, tile_name: str
) -> list[Tensor]:
    """They lie side by side, so that each of the two products that follow takes both at once."""
    tile = BACKWARD_TILES[tile_name]
    outputs = _backward_outputs(d_out, W_down, gate, hidden, unit, tile_name)
    weight = _blocks(W_down.contiguous(), tile.depth_bytes // W_down.itemsize, tile.columns)
    plain = [_blocks(tensor, tile.tokens, tile.columns) for tensor in (gate, hidden, *outputs[0].chunk(2, 1))]
    transposed = [None, None]
    if unit is not None:
        transposed = [_blocks(half, tile.columns, tile.tokens) for half in outputs[1].chunk(2)]
    _launch(swiglu_backward, tile, d_out, gate.shape[1], [weight, *plain, *transposed, unit])
    return outputs


gate_and_hidden.register_fake(_forward_outputs)
gate_and_up_gradients.register_fake(_backward_outputs)
