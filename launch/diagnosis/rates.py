"""How fast a device multiplies matrices, and how fast ranks sum gradients."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from longcarry.launch.runtime.ranks import Ranks

type Nodes = list[list[int]]  # the ranks on each node

MATRIX_SIDES = {"cuda": 8192, "cpu": 1024}
MESSAGE_BYTES = {"cuda": 2**28, "cpu": 2**24}
REPEATS = {"cuda": 50, "cpu": 5}


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The mean time of one call. The first round of calls only warms up."""
    for _ in ("warm up", "measure"):
        began = time.perf_counter()
        for _ in range(REPEATS[device.type]):
            work()
        torch.get_device_module(device).synchronize()
    return (time.perf_counter() - began) / REPEATS[device.type]


def matrix_rate(dtype: torch.dtype, device: torch.device) -> float:
    """In GFLOP/s, on random values: on zeros a GPU draws less power, and runs faster than it would in training."""
    side = MATRIX_SIDES[device.type]
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    return 2 * side**3 / _seconds(lambda: left @ right, device) / 1e9


def _all_reduce_rate(groups: list[list[int]], ranks: Ranks) -> float | None:
    """In GB/s that each rank sends, which NCCL's tests call bus bandwidth. The groups work at the same time."""
    groups = [group for group in groups if len(group) > 1]
    if not groups:
        return None
    own, _ = dist.new_subgroups_by_enumeration(groups)
    rate = None
    if isinstance(own, dist.ProcessGroup):
        message = torch.zeros(MESSAGE_BYTES[ranks.device.type] // 4, device=ranks.device)
        sent = 2 * message.nbytes * (own.size() - 1) / own.size()
        rate = sent / _seconds(lambda: dist.all_reduce(message, group=own), ranks.device) / 1e9
    ranks.wait()
    return rate


def within_nodes(nodes: Nodes, ranks: Ranks) -> float | None:
    return _all_reduce_rate(nodes, ranks)


def between_nodes(nodes: Nodes, ranks: Ranks) -> float | None:
    """The rate with the faster of this node's two neighbours in a ring, so that only a slow node itself looks slow."""
    measured = []
    for pairs in rounds_of_neighbours(len(nodes)):
        rate = _all_reduce_rate([nodes[one] + nodes[other] for one, other in pairs], ranks)
        if rate is not None:
            measured.append(rate)
    return max(measured, default=None)


def rounds_of_neighbours(count: int) -> list[list[tuple[int, int]]]:
    """Arrange the pairs of neighbours in a ring into rounds, so that no node is in two pairs of one round."""
    pairs = [(node, node + 1) for node in range(count - 1)]
    rounds = [pairs[0::2], pairs[1::2]]
    if count > 2:
        rounds.append([(0, count - 1)])
    return [pairs for pairs in rounds if pairs]


def over_all(nodes: Nodes, ranks: Ranks) -> float | None:
    """The rate over the whole job. With one or two nodes it is None, since another measurement has covered that."""
    return _all_reduce_rate([list(range(ranks.size))], ranks) if len(nodes) > 2 else None
