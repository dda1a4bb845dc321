"""Muon's matrices are dealt to the ranks, which orthogonalise them in stacks of one shape."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched, groupby

import numpy as np
import torch
from torch import Tensor

from longcarry.launch.optim.exchange import Exchange, deal
from longcarry.launch.optim.muon import flops_for, orthogonalised
from longcarry.launch.runtime.ranks import Ranks
from longcarry.model.memory import Shapes

# The most values that a rank orthogonalises at once, unless one matrix has more. It bounds the iteration's memory.
STACK_VALUES = 2**27


class Dealing:
    """All ranks must build it alike, and call it together."""

    def __init__(self, shapes: Shapes, held: Mapping[str, np.ndarray], ranks: Ranks) -> None:
        """`held` says for each matrix how many of its values each rank holds."""
        self._names = sorted(held, key=lambda name: tuple(shapes[name]))
        sizes = [held[name] for name in self._names]
        costs = [flops_for(shapes[name]) for name in self._names]
        self._exchange = Exchange(sizes, _nearest(deal(costs, ranks.size), costs, sizes), ranks)
        self._stacks = list(_stacks([tuple(shapes[self._names[index]]) for index in self._exchange.owned]))

    def updates(self, directions: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """From this rank's part of each direction to its part of that direction orthogonalised, where it has any."""
        parts = [directions[name] for name in self._names]
        whole = self._exchange.gather(parts)
        sizes = list(map(math.prod, self._stacks))
        # Each stack's result takes its place where the two have the same size.
        results = whole.view(dtype) if whole.element_size() == dtype.itemsize else torch.empty_like(whole, dtype=dtype)
        for shape, stack, result in zip(self._stacks, whole.split(sizes), results.split(sizes), strict=True):
            result.view(shape).copy_(orthogonalised(stack.view(shape), dtype))
        scattered = self._exchange.scatter(results, parts[0].device)
        return {self._names[index]: part for index, part in scattered.items()}


def _nearest(owners: list[int], costs: list[float], held: list[np.ndarray]) -> list[int]:
    """Swap matrices of equal cost between owners, so that as many as can stay with the rank that holds most of them."""
    vacancies = {cost: Counter[int]() for cost in costs}
    for cost, owner in zip(costs, owners, strict=True):
        vacancies[cost][owner] += 1
    staying = {}
    for index, cost in enumerate(costs):
        holder = int(held[index].argmax())
        if vacancies[cost][holder]:
            vacancies[cost][holder] -= 1
            staying[index] = holder
    remaining = {cost: counts.elements() for cost, counts in vacancies.items()}
    return [staying[index] if index in staying else next(remaining[cost]) for index, cost in enumerate(costs)]


def _stacks(shapes: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """The shapes [count, rows, columns] into which these sorted matrices fall."""
    for shape, alike in groupby(shapes):
        for stack in batched(alike, max(1, STACK_VALUES // math.prod(shape))):
            yield (len(stack), *shape)
