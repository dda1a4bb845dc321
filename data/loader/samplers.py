"""Which spans of a corpus a lane gets, turn after turn. Saved cursors count these turns, so the rules are a format."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from longcarry.data.loader.shuffle import permutation, shuffled, sorted_by_hash
from longcarry.data.shards.corpus import Corpus, Span

VERSION = 2  # in version 1, every corpus was dealt in turn, and a mixture had no rota
MOST_REPEATS = 0.003  # of an epoch, for a corpus to be dealt in turn
MOST_REPEATS_KEPT = 0.1  # for a run that began in turn to stay so; a new order would repeat what it has read
SHORTEST_STRETCH = 256  # tokens; lanes repeat each other rather than get less
LEEWAY = 100  # the end of a stretch moves by up to one in so many of its tokens, to fall between two documents
LEAST_LEEWAY = 32  # tokens


class Dealt(NamedTuple):
    spans: list[Span]
    order: Callable[[int], Sequence[int]]  # of their documents, from the count of these


@dataclass(frozen=True)
class RoundRobinSampler:
    """With the epochs' permutations of the spans laid end to end, lane l takes entries l, l + lanes, and so on."""

    corpus: Corpus
    lanes: int
    seed: int
    held_out: bool = False

    def dealt(self, lane: int, turn: int) -> Dealt | None:
        """None at a held-out end."""
        epoch, entry = divmod(lane + turn * self.lanes, self.corpus.spans)
        if self.held_out and epoch:
            return None
        span = self.corpus.locate(shuffled(entry, self.corpus.spans, f"{self.seed}/{epoch}"))
        return Dealt([span], partial(permutation, key=f"{self.seed}/{epoch}/{entry}"))

    def opens_with_a_part(self, lane: int) -> bool:
        return False


@dataclass(frozen=True)
class PartitionSampler:
    """Each epoch cuts the corpus into `count` equal stretches, from a document of its own on, and deals them in turn.

    A lane reads its stretch as spans, in shuffled order. A document that lies across an end is dealt in parts.
    A held-out stretch is read in order, so that its parts are the first and the last that the lane reads.
    """

    corpus: Corpus
    lanes: int
    seed: int
    count: int
    leeway: int  # tokens by which the end of a stretch may move, to fall between two documents
    held_out: bool = False

    def dealt(self, lane: int, turn: int) -> Dealt | None:
        """None at a held-out end."""
        spans = -(-self.corpus.tokens // (self.count * self.corpus.span_tokens))
        finished, span = divmod(turn, spans)
        epoch, entry = divmod(lane + finished * self.lanes, self.count)
        if self.held_out and epoch:
            return None
        if not self.held_out:
            span = shuffled(span, spans, f"{self.seed}/{epoch}/{entry}")
        tokens, whole, parts = _stretch(self, epoch, entry)
        low = tokens.start + len(tokens) * span // spans
        high = tokens.start + len(tokens) * (span + 1) // spans
        # As with documents, a part goes to the span that its last token is in.
        dealt = [*self.corpus.ending_within(max(low, whole.start), min(high, whole.stop))]
        if low < whole.start <= high and tokens.start < whole.start:
            dealt.insert(0, parts[0])
        if low < tokens.stop == high and whole.stop < tokens.stop:
            dealt.append(parts[-1])
        key = f"{self.seed}/{epoch}/{entry}/{span}"
        return Dealt(dealt, range if self.held_out else partial(sorted_by_hash, key=key))

    def opens_with_a_part(self, lane: int) -> bool:
        """Whether a held-out lane begins inside a document."""
        stretch = _stretch(self, 0, lane)
        return stretch.tokens.start < stretch.whole.start

    def cut(self, position: int) -> int:
        """Where a stretch that should end there does."""
        begin, document = self.corpus.document_at(position)
        nearest = min(begin, begin + int(document.tokens[0]), key=lambda edge: abs(edge - position))
        return nearest if abs(nearest - position) <= self.leeway else position


class Stretch(NamedTuple):
    tokens: range
    whole: range  # those of its whole documents
    parts: list[Span]  # one for the tokens before these, if there are any, and one for those after them


@lru_cache(4096)
def _stretch(sampler: PartitionSampler, epoch: int, entry: int) -> Stretch:
    corpus = sampler.corpus
    origin = 0
    if not sampler.held_out:
        origin, _ = corpus.document_at(shuffled(0, corpus.tokens, f"{sampler.seed}/{epoch}/origin"))
        entry = shuffled(entry, sampler.count, f"{sampler.seed}/{epoch}")
    start, stop = (sampler.cut(origin + corpus.tokens * end // sampler.count) for end in (entry, entry + 1))
    low = start
    high = stop
    parts = []
    begin, document = corpus.document_at(start)
    if begin < start < stop:
        low = min(stop, begin + int(document.tokens[0]))
        parts.append(document._replace(part=range(start - begin, low - begin)))
    begin, document = corpus.document_at(stop)
    if low <= begin < stop:
        high = begin
        parts.append(document._replace(part=range(stop - begin)))
    return Stretch(range(start, stop), range(low, high), parts)


Sampler = RoundRobinSampler | PartitionSampler


def for_training(corpus: Corpus, lanes: int, seed: int) -> Sampler:
    """In turn where that gives the lanes nearly equal shares of an epoch, or where there is nothing to gain."""
    share = corpus.tokens // lanes
    if repeats_in_turn(corpus, lanes) <= MOST_REPEATS or max(share, *corpus.lengths) < SHORTEST_STRETCH:
        return RoundRobinSampler(corpus, lanes, seed)
    count = max(1, min(lanes, corpus.tokens // SHORTEST_STRETCH))
    return PartitionSampler(corpus, lanes, seed, count, max(LEAST_LEEWAY, share // LEEWAY))


def is_crowded(corpus: Corpus, lanes: int) -> bool:
    """Whether lanes that are dealt it in turn repeat each other so much that a run had better begin a new epoch."""
    in_stretches = isinstance(for_training(corpus, lanes, seed=0), PartitionSampler)
    return in_stretches and repeats_in_turn(corpus, lanes) > MOST_REPEATS_KEPT


@lru_cache(256)
def repeats_in_turn(corpus: Corpus, lanes: int) -> float:
    """About what share of an epoch would be repeats, as lanes that are dealt little pass early into the next."""
    if lanes == 1:
        return 0.0
    share = corpus.tokens / lanes
    span = corpus.span_tokens
    # The variance of a lane's tokens in an epoch has three causes.
    of_lengths = share * sum(length * min(length, span) for length in corpus.lengths) / (span * len(corpus.lengths))
    of_short_last_spans = len(corpus.manifest.shards) / lanes * span**2 / 3
    of_one_span_more = span**2 / 4
    return math.sqrt((of_lengths + of_short_last_spans + of_one_span_more) / (2 * math.pi)) / share


@lru_cache(256)
def for_evaluation(corpus: Corpus, lanes: int, limit: int | None) -> Sampler:
    """Each lane will read at most `limit` tokens. Documents stay whole unless that would leave tokens unread."""
    in_turn = RoundRobinSampler(corpus, lanes, seed=0, held_out=True)
    if limit is None:
        return in_turn
    if sum(_dealt_up_to(in_turn, lane, limit) for lane in range(lanes)) == min(corpus.tokens, lanes * limit):
        return in_turn
    longest = max(1, limit - 1)  # a lane may open with an EOS of its own
    count = min(lanes, -(-corpus.tokens // longest))
    # A large set's stretches stay long enough to fill the lanes, and a small one's short enough to fit them.
    spare = max(corpus.tokens // count - limit - 1, longest - corpus.tokens // count - 1, 0)
    return PartitionSampler(corpus, lanes, seed=0, count=count, leeway=spare // 2, held_out=True)


def _dealt_up_to(sampler: RoundRobinSampler, lane: int, limit: int) -> int:
    tokens = turn = 0
    while tokens < limit and (dealt := sampler.dealt(lane, turn)):
        tokens += int(dealt.spans[0].tokens.sum())
        turn += 1
    return min(tokens, limit)
