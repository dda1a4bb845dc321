"""The collectives that a rank takes part in during one step."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from longcarry.launch.engine.settings import sums_locally
from longcarry.launch.optim.optimizer import BUCKETS, Treatment, buffers_of
from longcarry.launch.plan import rates
from longcarry.launch.plan.cluster import Kind, bytes_sent
from longcarry.launch.plan.compute import pass_time
from longcarry.launch.plan.memory import bucket_values
from longcarry.launch.plan.update import muon_shares
from longcarry.launch.plan.work import Work
from longcarry.model.memories import injected_memories_of, memories_of

type Purpose = Literal["gradients", "weights", "Muon", "context", "metrics"]
# The computation that a collective can run beside.
type Phase = Literal["first forward", "later forwards", "backwards", "last backward"]

SMALL_ALL_REDUCES = 6  # the count of targets, the loss, the gradient's norm, the signal to stop, and two for the log


class Collective(NamedTuple):
    purpose: Purpose
    kind: Kind
    # The bytes of the larger of its input and output, on the rank where that is largest. If the calls
    # differ, this is their mean.
    size: float
    ranks: int  # that it spans, which are neighbours
    calls: int  # in a step
    behind: Phase | None = None

    @property
    def hidden(self) -> bool:
        """Whether it runs beside computation. It costs nothing only for as long as that lasts."""
        return self.behind is not None

    @property
    def sent(self) -> float:
        """The bytes that a rank sends in all its calls."""
        return self.calls * bytes_sent(self.kind, self.size, self.ranks)


def step_collectives(work: Work) -> list[Collective]:
    """Without those of an evaluation or a save."""
    if work.ranks == 1:
        return []
    if work.config.train.zero_stage == 3:
        zero = [*_zero_3_gathers(work), *_zero_3_reductions(work)]
    elif sums_locally(work.config):
        zero = [*_reductions_by_depth(work), _updated_weights(work)]
    else:
        zero = [_all_reductions(work), _updated_weights(work)]
    metrics = Collective("metrics", "all_reduce", 8, work.ranks, SMALL_ALL_REDUCES)
    collectives = [*zero, *_for_muon(work), *_in_the_ring(work), metrics]
    return [collective for collective in collectives if collective.calls and collective.size]


def _buffers(work: Work) -> dict[Treatment, int]:
    """The values in each of the optimizer's flat buffers."""
    shapes = {name: one.shape for name, one in work.parameters.items() if one.claim.learns(work.frozen)}
    buffers = buffers_of(work.config, shapes, BUCKETS if sums_locally(work.config) else 1)
    return {treatment: sum(work.parameters[name].size for name in names) for treatment, names in buffers.items()}


def _reductions_by_depth(work: Work) -> Iterator[Collective]:
    """Each buffer leaves when the last backward pass has finished it, unless that pass is replayed from a graph."""
    can_replay = work.config.train.cuda_graph and work.layout.split.ranks == 1
    host_keeps_ahead = len(work.layout.groups) * sum(pass_time(work, rates.DOCUMENT)) > rates.HOST_PASS
    sends_early = host_keeps_ahead or not can_replay
    for treatment, values in _buffers(work).items():
        behind: Phase | None = "last backward" if sends_early and treatment.bucket else None
        yield Collective("gradients", "reduce_scatter", 4 * values, work.ranks, 1, behind)


def _all_reductions(work: Work) -> Collective:
    """DeepSpeed's own ZeRO-1 sums the gradients once a step, and ZeRO-2 at each pass."""
    times = 1 if work.config.train.zero_stage == 1 else work.passes
    buckets = math.ceil(work.learning_values / bucket_values(work))
    return Collective("gradients", "all_reduce", 4 * work.learning_values / buckets, work.ranks, times * buckets)


def _updated_weights(work: Work) -> Collective:
    buffers = len(_buffers(work))
    return Collective("weights", "all_gather", work.width * work.learning_values / buffers, work.ranks, buffers)


def _zero_3_gathers(work: Work) -> Iterator[Collective]:
    """Each block is fetched while those before it compute. Nothing comes before the embedding in a forward pass."""
    model = work.config.model
    injectors = sum(len(memory.layers()) for memory in injected_memories_of(model))
    blocks = model.num_hidden_layers + injectors
    table = work.width * work.table_values
    tables = 1 if model.tie_word_embeddings else 2
    block = (work.width * work.values - tables * table) / blocks

    def gathers(size: float, ranks: int, count: int, behind: Phase | None) -> Collective:
        return Collective("weights", "all_gather", size, ranks, count, behind)

    yield gathers(table, work.ranks, 1, None)
    yield gathers(block, work.ranks, blocks, "first forward")
    yield gathers(table, work.ranks, tables - 1, "first forward")
    if work.ranks_per_copy == 1:
        return

    sharers = work.ranks_per_copy or work.ranks
    later_forwards = work.passes + work.extra_forwards - 1
    yield gathers(table, sharers, 2 - tables, "first forward")  # a tied head was released after the embedding
    yield gathers(table, sharers, later_forwards, None)
    yield gathers(block, sharers, later_forwards * blocks, "later forwards")
    yield gathers(table, sharers, work.passes - 1, "later forwards")
    yield gathers(block, sharers, work.passes * blocks, "backwards")
    yield gathers(table, sharers, work.passes * 2, "backwards")


def _zero_3_reductions(work: Work) -> Iterator[Collective]:
    """At each pass. The last bucket, or the embedding if that is larger, is ready only when the pass ends."""
    bucket = bucket_values(work)
    embedding = 0 if work.frozen else work.table_values
    last = min(max(bucket, embedding), work.learning_values)
    earlier = work.learning_values - last
    if buckets := math.ceil(earlier / bucket):
        size = 4 * earlier / buckets
        yield Collective("gradients", "reduce_scatter", size, work.ranks, work.passes * buckets, "backwards")
    yield Collective("gradients", "reduce_scatter", 4 * last, work.ranks, work.passes)


def _for_muon(work: Work) -> Iterator[Collective]:
    """Whole matrices go to the ranks that orthogonalise them, and come back."""
    most_values = max(sum(matrix.size for matrix in share) for share in muon_shares(work))
    exchanges = 1 if sums_locally(work.config) else sum(treatment.muon for treatment in _buffers(work))
    if most_values:
        yield Collective("Muon", "all_to_all", work.width * most_values / exchanges, work.ranks, 2 * exchanges)


def _in_the_ring(work: Work) -> Iterator[Collective]:
    """Context parallelism's exchanges."""
    ring = work.layout.split.ranks
    if ring == 1:
        return
    model = work.config.model
    rows = work.layout.rows
    forwards = work.passes + work.extra_forwards
    times = forwards
    if work.config.train.activation_checkpointing:
        times += work.passes
    if work.gradient_crosses_ranks:
        times += work.passes

    def summaries(lane_bytes: int, count: int) -> Collective:
        """Every rank tells every other what its piece keeps of a state, and what it adds."""
        return Collective("context", "all_to_all", ring * rows * 2 * lane_bytes, ring, count)

    in_all_layers = times * model.num_hidden_layers
    keys_and_values = 2 * model.num_key_value_heads * model.head_dim
    hops = min(math.ceil(model.window / work.length), ring)
    yield Collective("context", "send", rows * model.window * keys_and_values * work.width, ring, in_all_layers * hops)
    yield summaries(8, forwards)  # the position in the document
    yield summaries(4 * model.sinks * keys_and_values, in_all_layers)
    for memory in memories_of(model):
        for shape in memory.state_shapes().values():
            yield summaries(4 * math.prod(shape), times * len(memory.layers()))
