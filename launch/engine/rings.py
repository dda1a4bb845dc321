"""The process groups of context parallelism."""

from functools import cache

import torch.distributed as dist

from longcarry.configs.schema import Config
from longcarry.data.loader.split import split_of
from longcarry.launch.runtime.ranks import Ranks
from longcarry.model.ring import Ring, ring_of


def join_ring(config: Config, ranks: Ranks) -> Ring | None:
    """None for a rank that shares its lanes with no other. All ranks must call it together."""
    split = split_of(config, ranks.rank, ranks.size)
    if split.ranks == 1:
        return None
    detaches = split.stops_gradient(config.train.carry)
    return ring_of(_own_group(split.ranks, ranks), ranks.device, detaches)


@cache
def _own_group(size: int, ranks: Ranks) -> dist.ProcessGroup:
    """Even a ring of all ranks has a group of its own, or its small messages would queue behind the gradients."""
    group, _ = dist.new_subgroups(size, timeout=ranks.watchdog.collectives_timeout)
    return group
