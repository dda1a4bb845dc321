"""Matrices of one shape that share a flat buffer of ZeRO's, and their way to the ranks that orthogonalise them."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from longcarry.launch.runtime.ranks import Ranks


class Stack:
    """Each rank holds a partition of the buffer, and owns a run of whole matrices. All ranks must call it together.

    ZeRO 1 and 2 cut the buffer as a whole, so a rank already holds most of what it owns. ZeRO-3 cuts every matrix into
    one slice for each rank. Either way, each matrix or slice may be followed by padding.
    """

    def __init__(self, count: int, shape: Sequence[int], gap: int, partition: int, zero: int, ranks: Ranks) -> None:
        """`gap` is the size of the spacer behind each matrix, and `partition` that of a rank's part of the buffer."""
        self._shape = tuple(shape)
        self._size = math.prod(shape)
        self._ranks = ranks
        firsts = [math.ceil(count * rank / ranks.size) for rank in range(ranks.size + 1)]
        self._own_count = firsts[ranks.rank + 1] - firsts[ranks.rank]
        self._slices = ranks.size if zero == 3 else 1
        self._slice_size = math.ceil(self._size / self._slices)
        self._stride = self._slice_size + math.ceil(gap / self._slices)

        # These are ranges of the buffer, or under ZeRO-3 of a rank's partition, which has a slice of every matrix.
        owned = [range(first * self._stride, end * self._stride) for first, end in pairwise(firsts)]
        starts = [0 if zero == 3 else rank * partition for rank in range(ranks.size)]
        held = [range(start, start + partition) for start in starts]
        self._for_each_owner = [_overlap(held[ranks.rank], other) for other in owned]
        self._from_each_holder = [_overlap(other, owned[ranks.rank]) for other in held]

    def gather(self, partition: Tensor) -> Tensor:
        """From this rank's partition to the matrices [count, rows, columns] that it owns, on its device."""
        values = partition[: sum(self._for_each_owner)].to(self._ranks.device)
        values = self._exchange(values, self._for_each_owner, self._from_each_holder)
        slices = values.view(self._slices, self._own_count, self._stride)[..., : self._slice_size]
        matrices = slices.transpose(0, 1).flatten(1)[:, : self._size]
        return matrices.unflatten(1, self._shape)

    def scatter(self, matrices: Tensor) -> Tensor:
        """The opposite of `gather`. The result lacks the padding at the end of the buffer, and has 0 for any other."""
        values = _padded(matrices.flatten(1), self._slices * self._slice_size)
        slices = values.unflatten(1, (self._slices, self._slice_size)).transpose(0, 1)
        values = _padded(slices, self._stride).flatten()
        return self._exchange(values, self._from_each_holder, self._for_each_owner)

    def _exchange(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self._ranks.beat()
        if self._ranks.size == 1:
            return values
        result = values.new_empty(sum(received))
        dist.all_to_all_single(result, values.contiguous(), received, sent)
        return result


def _overlap(one: range, other: range) -> int:
    return max(0, min(one.stop, other.stop) - max(one.start, other.start))


def _padded(values: Tensor, width: int) -> Tensor:
    missing = width - values.shape[-1]
    return F.pad(values, (0, missing)) if missing else values  # `pad` would copy even if nothing is missing
