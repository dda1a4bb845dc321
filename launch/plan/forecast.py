"""All that is calculated for a run on a cluster."""

from itertools import pairwise
from typing import NamedTuple

from longcarry.data.loader.layout import layout_of
from longcarry.launch.plan.cluster import Cluster
from longcarry.launch.plan.collectives import step_collectives
from longcarry.launch.plan.memory import peak_memory, room_for_a_step
from longcarry.launch.plan.saving import Disk, Stall, disk, stall
from longcarry.launch.plan.timing import StepTime, step_time
from longcarry.launch.plan.work import Work


class Forecast(NamedTuple):
    work: Work
    memory: dict[str, float]  # bytes on a GPU, by part
    fits: bool
    traffic: float  # the bytes that a rank sends in a step
    step: StepTime
    efficiency: float  # a GPU's tokens a second, as a share of those of one GPU alone
    hours: float  # of all steps
    disk: Disk
    stall: Stall

    @property
    def tokens_per_second(self) -> float:
        return self.work.config.data.tokens_per_step / self.step.total

    @property
    def gpu_hours(self) -> float:
        return self.work.ranks * self.hours


def forecast(work: Work, cluster: Cluster, document: int) -> Forecast:
    """`document` is the length of every document, in tokens."""
    memory = peak_memory(work)
    step = step_time(work, cluster, document)
    alone = step_time(_on_one_gpu(work), cluster, document)
    return Forecast(
        work=work,
        memory=memory,
        fits=sum(memory.values()) <= room_for_a_step(work.config, cluster.gpu_memory),
        traffic=sum(collective.sent for collective in step_collectives(work)),
        step=step,
        efficiency=alone.total / (work.ranks * step.total),
        hours=_run_seconds(work, cluster, document) / 3600,
        disk=disk(work),
        stall=stall(work, cluster),
    )


def _on_one_gpu(work: Work) -> Work:
    """The whole step in the fastest layout, as if the GPU had the memory for it."""
    config = work.with_train(zero=1, context_parallel=1, offload_state=False, offload_optimizer=False).config
    return work._replace(config=config, ranks=1, layout=layout_of(config, 0, 1))


def _run_seconds(work: Work, cluster: Cluster, document: int) -> float:
    """Steps are shorter during the ramp, and while the backbone is frozen."""
    data = work.config.data
    train = work.config.train
    changes = [train.frozen_steps, *(last for last, _ in data.ramp)]
    borders = sorted({0, train.steps, *(min(step, train.steps) for step in changes)})
    seconds = 0.0
    for before, last in pairwise(borders):
        its_work = work._replace(chunks=data.chunks_at(last), frozen=last <= train.frozen_steps)
        seconds += (last - before) * step_time(its_work, cluster, document).total
    return seconds
