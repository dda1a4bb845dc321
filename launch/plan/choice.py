"""`train.zero: auto` and the keys beside it: choose the layout with the shortest calculated step that fits."""

from collections.abc import Iterator
from itertools import product

from longcarry.configs.schema import Config, TrainConfig
from longcarry.launch.plan.cluster import Cluster
from longcarry.launch.plan.memory import peak_memory, room_for_a_step
from longcarry.launch.plan.rates import DOCUMENT
from longcarry.launch.plan.timing import step_time, traffic_seconds
from longcarry.launch.plan.work import Work, work_of


def choose_layout(config: Config, ranks: int, ranks_per_node: int, memory_bytes: float) -> Config:
    """Fill in whichever of `train.zero`, `hpz`, `keep_weights` and `offload_state` are open.

    An `hpz` of 1 is off. Below stage 3, `hpz` and `keep_weights` have no effect and are left as they are.

    ZeRO-1 is taken whenever it fits, and the leanest layout if none does. The result follows from the arguments alone,
    so every rank must give the same `memory_bytes`.
    """
    cluster = Cluster(gpus_per_node=ranks_per_node, gpu_memory=memory_bytes)
    return best_work(work_of(config, ranks), cluster).config


def best_work(work: Work, cluster: Cluster) -> Work:
    """`work` in the layout that a job on this cluster would choose. A job knows only its nodes' size and memory."""
    as_known = Cluster(cluster.gpus_per_node, cluster.gpu_memory)
    keys = _open_keys(work.config.train, work.ranks, cluster.gpus_per_node)
    return _best([work.with_train(**values) for values in keys], as_known)


def _best(candidates: list[Work], cluster: Cluster) -> Work:
    room = room_for_a_step(candidates[0].config, cluster.gpu_memory)
    fitting = [candidate for candidate in candidates if _memory(candidate) <= room]
    if not fitting:
        return min(candidates, key=_memory)
    under_zero_1 = [candidate for candidate in fitting if candidate.config.train.zero == 1]
    return min(under_zero_1 or fitting, key=lambda candidate: _cost(candidate, cluster))


def _cost(work: Work, cluster: Cluster) -> tuple[float, float]:
    """Of two equally fast layouts, the one with less hidden traffic suffers less if the links are slower."""
    return step_time(work, cluster, DOCUMENT).total, sum(traffic_seconds(work, cluster).values())


def _memory(work: Work) -> float:
    return sum(peak_memory(work).values())


def _open_keys(train: TrainConfig, ranks: int, ranks_per_node: int) -> Iterator[dict[str, int | bool]]:
    """Every combination that the user's values allow. The plainer come first, and so win a tie."""
    has_whole_nodes = ranks > ranks_per_node and ranks % ranks_per_node == 0
    for zero in (1, 2, 3) if train.zero == "auto" else (train.zero,):
        values = {"offload_state": _given_or(train.offload_state, [False, True])}
        if zero == 3:
            values["keep_weights"] = _given_or(train.keep_weights, [False, True])
            values["hpz"] = _given_or(train.hpz, [1, ranks_per_node] if has_whole_nodes else [1])
        for combination in product(*values.values()):
            yield {"zero": zero} | dict(zip(values, combination, strict=True))


def _given_or(given: int | None, options: list[int]) -> list[int]:
    return options if given is None else [given]
