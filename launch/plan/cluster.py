"""The nodes and links that a plan assumes, and the time that a collective takes on them."""

import math
from typing import Literal, NamedTuple

type Kind = Literal["reduce_scatter", "all_gather", "all_reduce", "all_to_all", "send"]

GB = 1e9
GIB = 2**30
LATENCY = 10e-6  # seconds, of any collective
HOP_LATENCY = 2e-6  # and for each message that must follow another


class Cluster(NamedTuple):
    """By default, nodes of eight H100s. Speeds are in bytes a second."""

    gpus_per_node: int = 8
    gpu_memory: float = 78 * GIB
    inside: float = 350 * GB  # for each GPU, within its node
    between: float = 45 * GB  # for each GPU, to other nodes
    ring: float | None = None  # the bus bandwidth of a ring collective over several nodes, if it is known

    @property
    def ring_across_nodes(self) -> float:
        """Such a collective runs several rings at once, and so uses the network cards of all a node's GPUs."""
        return self.ring or min(self.inside, self.gpus_per_node * self.between)

    def seconds(self, kind: Kind, size: float, ranks: int, job_ranks: int) -> float:
        """One collective of `size` bytes. All the job's ranks take it at once, in groups of `ranks` neighbours."""
        if job_ranks <= self.gpus_per_node or self.gpus_per_node % ranks == 0:
            speed = self.inside
        elif kind in ("all_to_all", "send"):
            speed = self.between
        else:
            speed = self.ring_across_nodes
        return LATENCY + _hops(kind, ranks) * HOP_LATENCY + bytes_sent(kind, size, ranks) / speed


def bytes_sent(kind: Kind, size: float, ranks: int) -> float:
    """By one rank. An all-reduce is a reduce-scatter and then an all-gather."""
    if kind == "send":
        return size
    for_the_others = size * (ranks - 1) / ranks
    return 2 * for_the_others if kind == "all_reduce" else for_the_others


def _hops(kind: Kind, ranks: int) -> int:
    if kind == "send":
        return 1
    if kind == "all_reduce":  # where latency counts, it goes up and down a tree
        return 2 * math.ceil(math.log2(ranks))
    return ranks - 1
