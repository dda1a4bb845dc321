"""Muon's orthogonalisation of matrices whose parts ZeRO has spread over the ranks."""

from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Protocol

import torch
from torch import Tensor

from longcarry.launch.optim.optimizer import DIRECTION, orthogonalised
from longcarry.launch.runtime.ranks import Ranks


class Partitions(Protocol):
    """What Muon needs of `Engine`, which describes each member."""

    ranks: Ranks
    dtype: torch.dtype

    @property
    def shapes(self) -> Mapping[str, Sequence[int]]: ...

    def get(self, name: str, slot: str) -> Tensor: ...

    def put(self, name: str, slot: str, value: Tensor) -> None: ...


def orthogonalise_directions(partitions: Partitions, names: list[str]) -> None:
    """Replace the update direction of each named matrix by its orthogonalised form.

    The iteration needs a whole matrix. So the ranks work in rounds: each takes one matrix, and sends its result to all.
    """
    ranks = partitions.ranks
    for round_of_names in batched(names, ranks.size):
        own = None
        for owner, name in enumerate(round_of_names):
            direction = partitions.get(name, DIRECTION)  # a collective, so every rank asks for every matrix
            if owner == ranks.rank:
                own = direction.to(partitions.dtype)
        if own is not None:
            own = orthogonalised(own)
        for owner, name in enumerate(round_of_names):
            result = ranks.broadcast(owner, own, partitions.shapes[name], partitions.dtype)
            partitions.put(name, DIRECTION, result)
