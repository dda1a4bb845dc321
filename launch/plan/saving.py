"""The disk space that checkpoints take, and how long a save holds up training."""

from typing import NamedTuple

import numpy as np

from longcarry.launch.optim.exchange import deal
from longcarry.launch.plan import rates
from longcarry.launch.plan.cluster import Cluster
from longcarry.launch.plan.memory import lane_size
from longcarry.launch.plan.work import Work


class Disk(NamedTuple):
    """The most checkpoints that exist at once."""

    each: int  # bytes
    kept: int
    milestones: int
    being_written: int = 1

    @property
    def total(self) -> int:
        return self.each * (self.kept + self.milestones + self.being_written)


class Stall(NamedTuple):
    """Seconds."""

    usual: float
    first: float  # a job's first save also pins the host memory for the lanes' state


def checkpoint_size(work: Work) -> int:
    """The bytes of a checkpoint in which every lane's attention window is full."""
    return sum(_parameter_files(work)) + work.config.data.lanes * lane_size(work.config)


def disk(work: Work) -> Disk:
    checkpoint = work.config.checkpoint
    milestones = work.config.train.steps // checkpoint.milestones if checkpoint.milestones else 0
    return Disk(checkpoint_size(work), checkpoint.keep, milestones)


def stall(work: Work, cluster: Cluster) -> Stall:
    """All ranks wait for the busiest writer to receive its files, and to copy them and its lanes' state to the host."""
    sizes = _parameter_files(work)
    files = float(np.bincount(deal(sizes, work.ranks), sizes).max())
    lanes = sum(map(len, work.layout.groups))
    states = lanes * lane_size(work.config)
    seconds = (files + states) / rates.HOST_LINK
    if work.ranks > 1:
        seconds += cluster.seconds("all_to_all", files, work.ranks, work.ranks)
    return Stall(seconds, seconds + states / rates.PINNING)


def _parameter_files(work: Work) -> list[int]:
    """The bytes of each. A parameter has one for its fp32 weight, and one for its moments."""
    weights = [4 * parameter.size for parameter in work.parameters.values()]
    moments = [(4 if parameter.muon else 8) * parameter.size for parameter in work.learning]
    return weights + moments
