"""Where ZeRO keeps the values of the weights that share a flat buffer."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor


class Place(NamedTuple):
    held: np.ndarray  # how many of the weight's values each rank holds
    own: slice  # where this rank's lie in its partition


def slices(size: int, ranks: int) -> np.ndarray:
    """ZeRO-3 cuts every weight into equal slices, of which the last may be partly or wholly padding."""
    return _shares(size, 0, math.ceil(size / ranks), ranks)


def places(
    sizes: Sequence[int], gaps: Sequence[int], partition: Tensor, zero: int, rank: int, ranks: int
) -> Iterator[Place]:
    """Each weight is followed by a spacer of its `gaps`. ZeRO 1 and 2 cut the buffer as a whole."""
    begin = 0
    for size, gap in zip(sizes, gaps, strict=True):
        if zero == 3:
            held = slices(size, ranks)
            first = begin
            begin += math.ceil(size / ranks) + math.ceil(gap / ranks)
        else:
            held = _shares(size, begin, len(partition), ranks)
            first = max(0, begin - rank * len(partition))
            begin += size + gap
        yield Place(held, slice(first, first + int(held[rank])))


def _shares(size: int, begin: int, width: int, ranks: int) -> np.ndarray:
    """How many of the `size` values from `begin` on lie in each rank's `width` values."""
    return np.diff(np.clip(np.arange(ranks + 1) * width - begin, 0, size))
