"""State passing: the sequential step that links the tiles of a row, for the gated scan and for linear attention.

Both first reduce each tile of tokens to a linear step, `state = kept × state + added`. This kernel then applies those
steps in order, and writes down the state that enters each tile.
"""

import triton
import triton.language as tl
from torch import Tensor

from longcarry.kernels.common.triton_math import launch

BLOCK = 128  # The elements of the state that one program follows.


@triton.jit(do_not_specialize=["tiles"])
def state_passing(
    kept: tl.tensor,
    added: tl.tensor,
    first: tl.tensor,
    entering: tl.tensor,
    last: tl.tensor,
    tiles: tl.int32,
    SIZE: tl.constexpr,
    KEPT_PER_ELEMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    BACKWARDS: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    element = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    state = tl.load(first + row * SIZE + element, element < SIZE, 0.0)
    # A step is so short that its loads must be issued many steps ahead.
    for step in tl.range(0, tiles, num_stages=16):
        tile = row * tiles + (tiles - 1 - step if BACKWARDS else step)
        offsets = tile * SIZE + element
        tl.store(entering + offsets, state, element < SIZE)
        # Adding 0 × element repeats a tile's one factor for every element.
        keep = tl.load(kept + (offsets if KEPT_PER_ELEMENT else tile + 0 * element), element < SIZE, 0.0)
        # A reset selects zero, because a product with zero would keep a NaN.
        state = tl.where(keep == 0, 0.0, keep * state) + tl.load(added + offsets, element < SIZE, 0.0)
    tl.store(last + row * SIZE + element, state, element < SIZE)


def pass_states(kept: Tensor, added: Tensor, first: Tensor, entering: Tensor, last: Tensor, backwards: bool) -> None:
    """Starting from `first` [B, ...], fill `entering` [B, tiles, ...] and `last` [B, ...].

    `kept` has the shape of `added`, or one value for each tile. A gradient is passed `backwards`, from the last tile.
    """
    rows, tiles = added.shape[:2]
    size = first[0].numel()
    kept_per_element = kept.shape == added.shape
    grid = (triton.cdiv(size, BLOCK), rows)
    tensors = (kept, added, first, entering, last)
    launch(state_passing, grid, *tensors, tiles, size, kept_per_element, BLOCK, backwards, num_warps=1)
