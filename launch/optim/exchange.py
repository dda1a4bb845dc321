"""Bring each tensor whole to one rank, from the parts that ZeRO has spread over all, in a single all-to-all."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from longcarry.launch.runtime.ranks import Ranks


def deal(costs: Sequence[float], ranks: int) -> list[int]:
    """An owner for each cost: the largest goes first, and each to the rank with the least load so far."""
    by_load = [(0.0, rank) for rank in range(ranks)]  # a heap
    owners = [0] * len(costs)
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, owners[index] = by_load[0]
        heapq.heapreplace(by_load, (load + costs[index], owners[index]))
    return owners


class Exchange:
    """All ranks must build it alike, and call it together."""

    def __init__(self, held: Sequence[np.ndarray], owners: Sequence[int], ranks: Ranks) -> None:
        """`held` says for each tensor how many of its values each rank holds. They follow in the order of the ranks."""
        self._ranks = ranks
        sizes = np.stack(held)
        self.owned = [index for index, owner in enumerate(owners) if owner == ranks.rank]

        # What this rank holds travels in the order of the owners.
        own_sizes = sizes[:, ranks.rank]
        self._held = sorted(np.flatnonzero(own_sizes).tolist(), key=owners.__getitem__)
        self._held_sizes = own_sizes[self._held].tolist()
        self._by_owner = np.bincount(owners, own_sizes, ranks.size).astype(np.int64).tolist()

        # What it owns travels in the order of the holders, and is wanted in the order of the tensors.
        pieces = sizes[self.owned]
        self._by_holder = pieces.sum(0).tolist()
        _, holders = np.nonzero(pieces)
        travel_order = np.argsort(holders, kind="stable")
        piece_sizes = pieces[pieces > 0]
        self._to_travel = (piece_sizes.tolist(), travel_order.tolist())
        self._from_travel = (piece_sizes[travel_order].tolist(), np.argsort(travel_order).tolist())

    def gather(self, parts: Sequence[Tensor]) -> Tensor:
        """From this rank's part of every tensor to the tensors that it owns, end to end on its device."""
        sent = torch.cat([parts[0][:0], *(parts[index] for index in self._held)]).to(self._ranks.device)
        received = self._all_to_all(sent, self._by_owner, self._by_holder)
        return _reordered(received, *self._from_travel)

    def scatter(self, values: Tensor, device: torch.device) -> dict[int, Tensor]:
        """The opposite of `gather`. Returns the parts that are not empty, by their tensor's index."""
        sent = _reordered(values, *self._to_travel)
        received = self._all_to_all(sent, self._by_holder, self._by_owner).to(device)
        return dict(zip(self._held, received.split(self._held_sizes), strict=True))

    def _all_to_all(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self._ranks.beat()
        if self._ranks.size == 1:
            return values
        result = values.new_empty(sum(received))
        dist.all_to_all_single(result, values, received, sent)
        return result


def _reordered(values: Tensor, sizes: list[int], order: list[int]) -> Tensor:
    if order == sorted(order):
        return values
    pieces = values.split(sizes)
    return torch.cat([pieces[index] for index in order])
