"""The walk that carries a state over a row's tiles, once each tile knows what it keeps and what it adds."""

import triton
import triton.language as tl
from torch import Tensor

from longcarry.kernels.common.triton_math import launch

BLOCK = 128


@triton.jit(do_not_specialize=["tiles"])
def carry_over_tiles(
    kept: tl.tensor, added: tl.tensor, first: tl.tensor, entering: tl.tensor, last: tl.tensor, tiles: tl.int32,
    SIZE: tl.constexpr, BY_CELL: tl.constexpr, BLOCK: tl.constexpr, BACKWARDS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    state = tl.load(first + row * SIZE + cell, cell < SIZE, 0.0)
    for step in tl.range(0, tiles, num_stages=16):  # a step is so short that loads must be far ahead
        tile = row * tiles + (tiles - 1 - step if BACKWARDS else step)
        at = tile * SIZE + cell
        tl.store(entering + at, state, cell < SIZE)
        keep = tl.load(kept + (at if BY_CELL else tile + 0 * cell), cell < SIZE, 0.0)
        state = tl.where(keep == 0, 0.0, keep * state) + tl.load(added + at, cell < SIZE, 0.0)
    tl.store(last + row * SIZE + cell, state, cell < SIZE)


def carry(kept: Tensor, added: Tensor, first: Tensor, entering: Tensor, last: Tensor, backwards: bool) -> None:
    """Fill `entering` [B, tiles, ...] and `last` [B, ...]. `kept` has the shape of `added`, or one value a tile."""
    size = first[0].numel()
    grid, sizes = (triton.cdiv(size, BLOCK), len(first)), (added.shape[1], size, kept.shape == added.shape, BLOCK)
    launch(carry_over_tiles, grid, kept, added, first, entering, last, *sizes, backwards, num_warps=1)
