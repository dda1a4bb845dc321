"""Share out things that cannot be divided, as the ranks do with Muon's matrices and with a checkpoint's files."""

import heapq
from collections.abc import Callable, Iterable


def deal[T](things: Iterable[T], cost: Callable[[T], float], ranks: int) -> list[list[T]]:
    """Each rank's share. The costliest thing goes first, and each goes to the rank that has the least so far."""
    shares: list[list[T]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for thing in sorted(things, key=cost, reverse=True):
        load, rank = loads[0]
        shares[rank].append(thing)
        heapq.heapreplace(loads, (load + cost(thing), rank))
    return shares
