"""The time of one step: its computation, and the traffic that this does not hide."""

from collections import defaultdict
from typing import NamedTuple

from longcarry.launch.optim.optimizer import BUCKETS
from longcarry.launch.plan import rates
from longcarry.launch.plan.cluster import Cluster
from longcarry.launch.plan.collectives import Phase, step_collectives
from longcarry.launch.plan.compute import PassTime, pass_time, passes_seconds
from longcarry.launch.plan.memory import lane_size
from longcarry.launch.plan.update import update_seconds
from longcarry.launch.plan.work import Work


class StepTime(NamedTuple):
    """Seconds."""

    passes: float
    update: float
    exposed_traffic: float
    offloaded_state: float

    @property
    def total(self) -> float:
        return sum(self)


def step_time(work: Work, cluster: Cluster, document: int) -> StepTime:
    """`document` is the length of every document, in tokens."""
    time = pass_time(work, document)
    exposed = _exposed_traffic(work, cluster, time)
    return StepTime(passes_seconds(work, time), update_seconds(work), exposed, _moving_the_state(work))


def traffic_seconds(work: Work, cluster: Cluster) -> dict[Phase | None, float]:
    """The time of a step's collectives, one after another, by the phase that they run behind."""
    seconds: dict[Phase | None, float] = defaultdict(float)
    for collective in step_collectives(work):
        each = cluster.seconds(collective.kind, collective.size, collective.ranks, work.ranks)
        seconds[collective.behind] += collective.calls * each
    return seconds


def _exposed_traffic(work: Work, cluster: Cluster, time: PassTime) -> float:
    """Traffic is hidden only for as long as its phase lasts."""
    lasts: dict[Phase | None, float] = {
        None: 0.0,
        "first forward": time.forward,
        "later forwards": (work.passes + work.extra_forwards - 1) * time.forward,
        "backwards": work.passes * time.backward,
        "last backward": time.backward * (1 - 1 / BUCKETS),  # from when the first bucket is finished
    }
    return sum(max(0.0, seconds - lasts[phase]) for phase, seconds in traffic_seconds(work, cluster).items())


def _moving_the_state(work: Work) -> float:
    """Each group's state comes from the host and goes back. None of that is taken to be hidden."""
    groups = len(work.layout.groups)
    if not work.config.train.offload_state or groups == 1:
        return 0.0
    return 2 * groups * work.layout.rows * lane_size(work.config) / rates.HOST_LINK
