"""Samplers decide which spans of a corpus each lane reads, one turn after another.

Saved cursors count these turns, so the rules here are part of the checkpoint format. Checkpoints and metrics store
their VERSION under the key `dealing`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from longcarry.data.arithmetic import ceil_div
from longcarry.data.loader.shuffle import permutation, shuffled, sorted_by_hash
from longcarry.data.shards.corpus import Corpus, Span

VERSION = 2  # version 1 sampled every corpus round-robin, and a mixture had no schedule
MAX_REPEATS = 0.003  # the share of an epoch that may be repeats, for a corpus to be sampled round-robin
MAX_REPEATS_ON_RESUME = 0.1  # the same for a run of version 1, where a new order would repeat what it has read
SHORTEST_PARTITION = 256  # tokens; lanes repeat each other rather than get less
LEEWAY_DIVISOR = 100  # a partition's end moves by up to this fraction of its length, to fall between two documents
LEAST_LEEWAY = 32  # tokens


class Assignment(NamedTuple):
    """What a lane reads in one turn."""

    spans: list[Span]
    order: Callable[[int], Sequence[int]]  # given the number of their documents, the order in which to read them


@dataclass(frozen=True)
class RoundRobinSampler:
    """Each epoch permutes the spans. With the epochs laid end to end, lane l takes entries l, l + lanes, and so on."""

    corpus: Corpus
    lanes: int
    seed: int
    held_out: bool = False

    def assignment(self, lane: int, turn: int) -> Assignment | None:
        """Return None at the end of a held-out set."""
        epoch, entry = divmod(lane + turn * self.lanes, self.corpus.spans)
        if self.held_out and epoch > 0:
            return None
        span = self.corpus.locate(shuffled(entry, self.corpus.spans, f"{self.seed}/{epoch}"))
        return Assignment([span], partial(permutation, key=f"{self.seed}/{epoch}/{entry}"))

    def begins_inside_a_document(self, lane: int) -> bool:
        return False


@dataclass(frozen=True)
class PartitionSampler:
    """Each epoch cuts the corpus into `count` equal partitions, beginning at a random document, for the lanes to take.

    A lane reads the spans of its partition in shuffled order. A document that crosses the end of a partition is split
    into parts. A held-out partition is read in order, so that those parts are the first and the last that it gives.
    """

    corpus: Corpus
    lanes: int
    seed: int
    count: int
    leeway: int  # tokens by which the end of a partition may move, to fall between two documents
    held_out: bool = False

    def assignment(self, lane: int, turn: int) -> Assignment | None:
        """Return None at the end of a held-out set."""
        turns_per_partition = ceil_div(self.corpus.tokens, self.count * self.corpus.span_tokens)
        partitions_done, number = divmod(turn, turns_per_partition)
        epoch, entry = divmod(lane + partitions_done * self.lanes, self.count)
        if self.held_out and epoch > 0:
            return None
        if not self.held_out:
            number = shuffled(number, turns_per_partition, f"{self.seed}/{epoch}/{entry}")

        tokens, whole, head, tail = _partition(self, epoch, entry)
        low = tokens.start + len(tokens) * number // turns_per_partition
        high = tokens.start + len(tokens) * (number + 1) // turns_per_partition
        spans = list(self.corpus.ending_within(max(low, whole.start), min(high, whole.stop)))
        # Like a whole document, a part belongs to the turn in which its last token lies.
        if head is not None and low < whole.start <= high:
            spans.insert(0, head)
        if tail is not None and low < tokens.stop == high:
            spans.append(tail)
        if self.held_out:
            return Assignment(spans, range)
        return Assignment(spans, partial(sorted_by_hash, key=f"{self.seed}/{epoch}/{entry}/{number}"))

    def begins_inside_a_document(self, lane: int) -> bool:
        """Only a held-out lane asks, so this looks at the first epoch."""
        return _partition(self, 0, lane).head is not None

    def snap_to_boundary(self, position: int) -> int:
        """Move the end of a partition to the nearest document boundary, if that is within the leeway."""
        begin, document = self.corpus.document_at(position)
        end = begin + int(document.tokens[0])
        nearest = min(begin, end, key=lambda boundary: abs(boundary - position))
        return nearest if abs(nearest - position) <= self.leeway else position


class Partition(NamedTuple):
    tokens: range  # positions in the corpus
    whole: range  # those that its whole documents take
    head: Span | None  # the part of a document that comes before them
    tail: Span | None  # the part of a document that comes after them


@lru_cache(4096)
def _partition(sampler: PartitionSampler, epoch: int, entry: int) -> Partition:
    corpus = sampler.corpus
    origin = 0
    if not sampler.held_out:
        origin, _ = corpus.document_at(shuffled(0, corpus.tokens, f"{sampler.seed}/{epoch}/origin"))
        entry = shuffled(entry, sampler.count, f"{sampler.seed}/{epoch}")
    start = sampler.snap_to_boundary(origin + corpus.tokens * entry // sampler.count)
    stop = sampler.snap_to_boundary(origin + corpus.tokens * (entry + 1) // sampler.count)

    whole_start = start
    head = None
    begin, document = corpus.document_at(start)
    if begin < start < stop:
        whole_start = min(stop, begin + int(document.tokens[0]))
        head = document._replace(part=range(start - begin, whole_start - begin))

    whole_stop = stop
    tail = None
    begin, document = corpus.document_at(stop)
    if whole_start <= begin < stop:
        whole_stop = begin
        tail = document._replace(part=range(stop - begin))
    return Partition(range(start, stop), range(whole_start, whole_stop), head, tail)


type Sampler = RoundRobinSampler | PartitionSampler


def for_training(corpus: Corpus, lanes: int, seed: int) -> Sampler:
    """Sample round-robin if that gives the lanes nearly equal shares of an epoch, or if partitions would not help."""
    share = corpus.tokens // lanes
    is_tiny = max(share, *corpus.lengths) < SHORTEST_PARTITION
    if is_tiny or round_robin_repeats(corpus, lanes) <= MAX_REPEATS:
        return RoundRobinSampler(corpus, lanes, seed)
    count = max(1, min(lanes, corpus.tokens // SHORTEST_PARTITION))
    leeway = max(LEAST_LEEWAY, share // LEEWAY_DIVISOR)
    return PartitionSampler(corpus, lanes, seed, count, leeway)


def is_crowded(corpus: Corpus, lanes: int) -> bool:
    """Whether round-robin lanes repeat each other so much that a run of version 1 should begin a new epoch."""
    prefers_partitions = isinstance(for_training(corpus, lanes, seed=0), PartitionSampler)
    return prefers_partitions and round_robin_repeats(corpus, lanes) > MAX_REPEATS_ON_RESUME


@lru_cache(256)
def round_robin_repeats(corpus: Corpus, lanes: int) -> float:
    """Estimate the share of an epoch that would be repeats. Lanes with few tokens pass early into the next one."""
    if lanes == 1:
        return 0.0
    share = corpus.tokens / lanes
    span = corpus.span_tokens
    # The variance of a lane's tokens in an epoch has three causes.
    of_lengths = share * sum(length * min(length, span) for length in corpus.lengths) / (span * len(corpus.lengths))
    of_short_last_spans = len(corpus.manifest.shards) / lanes * span**2 / 3
    of_one_span_more = span**2 / 4
    variance = of_lengths + of_short_last_spans + of_one_span_more
    mean_shortfall = math.sqrt(variance / (2 * math.pi))  # of a normal variable, below its mean
    return mean_shortfall / share


@lru_cache(256)
def for_evaluation(corpus: Corpus, lanes: int, limit: int | None) -> Sampler:
    """Each lane will read at most `limit` tokens. Documents stay whole, unless that would leave tokens unread."""
    round_robin = RoundRobinSampler(corpus, lanes, seed=0, held_out=True)
    if limit is None:
        return round_robin
    readable = sum(_tokens_assigned(round_robin, lane, limit) for lane in range(lanes))
    if readable == min(corpus.tokens, lanes * limit):
        return round_robin
    longest = max(1, limit - 1)  # a lane may open with an EOS of its own
    count = min(lanes, ceil_div(corpus.tokens, longest))
    length = corpus.tokens // count
    # When their ends move, a large set's partitions must still fill the lanes, and a small set's must still fit.
    spare = max(length - limit - 1, longest - length - 1, 0)
    return PartitionSampler(corpus, lanes, seed=0, count=count, leeway=spare // 2, held_out=True)


def _tokens_assigned(sampler: RoundRobinSampler, lane: int, limit: int) -> int:
    """Count the tokens that a held-out lane gets, up to the limit."""
    tokens = 0
    turn = 0
    while tokens < limit:
        assignment = sampler.assignment(lane, turn)
        if assignment is None:
            return tokens
        tokens += int(assignment.spans[0].tokens.sum())
        turn += 1
    return limit
