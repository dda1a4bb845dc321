"""Decide when a lane reads which source of a mixture.

A lane reads a source in time slots, one in each period, and the lanes' periods are evenly staggered. At any moment the
source therefore has its share of the lanes, and over a period it has its share of each lane's tokens.

The source with the longest documents has the highest priority. The next has its slots in the time that is left, and so
on, and the last takes the rest. Time is the lane's count of tokens, so a schedule needs nothing but the lane's cursor.
"""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.samplers import LEEWAY_DIVISOR, SHORTEST_PARTITION

STAGGER_DOCUMENTS = 4  # documents that a lane reads between the beginning of its slot and that of the next lane's
NEGLIGIBLE = 16  # a length that is so many times smaller than another does not matter beside it
FIRST_OVERRUN = 1024  # tokens of an open document that are still read after the mixture has changed
PRIMES = (5, 2, 3, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)  # their square roots stagger the lanes


class Slots(NamedTuple):
    """The time slots of one source. Their clock counts only its tokens and those of the sources of lower priority."""

    source: int  # its number in the mixture
    period: int
    length: float  # of the slot with which each period opens
    overrun: int  # tokens that a document may go on past a slot's end; one that needs more waits for the next slot
    margin: int  # no document begins this near to a slot's end, which makes up for the mean overrun


class MixtureSchedule:
    """One lane's schedule. `counts` are the tokens that the lane has had from each source since the mixture began."""

    def __init__(self, mixture: Mixture, lane: int, lanes: int, earlier: Sequence[int] = ()) -> None:
        """`earlier` is what the average lane had from each source in earlier mixtures."""
        self._slots = _slots_by_priority(mixture, lanes)
        self._offsets = []  # how far each source is into its period when the mixture begins
        for priority, slots in enumerate(self._slots):
            # A new mixture keeps the lanes' order, so those that have read the least of a source go first.
            periods_done = earlier[slots.source] / slots.length if earlier else 0
            phase = _phase(lane, lanes, priority) + periods_done + slots.length / slots.period
            self._offsets.append(int(phase % 1 * slots.period))

    def next_source(self, counts: Sequence[int]) -> int:
        """Return the source of the lane's next document."""
        time = sum(counts)
        for slots, offset in zip(self._slots[:-1], self._offsets, strict=False):
            if _is_due(slots, _quota(slots, offset, time), counts[slots.source]):
                return slots.source
            time -= counts[slots.source]
        return self._slots[-1].source

    def allowed(self, counts: Sequence[int], source: int, rest: int) -> int:
        """Say how many tokens may be read now, from a document of that source that has `rest` tokens to go."""
        time = sum(counts)
        left = sys.maxsize  # until the source's slot ends, or a slot of higher priority begins
        for slots, offset in zip(self._slots, self._offsets, strict=True):
            quota = _quota(slots, offset, time)
            if slots.source == source:
                break
            if _is_due(slots, quota, counts[slots.source]):
                left = 0
            else:
                left = min(left, slots.period - (time + offset) % slots.period)
            time -= counts[slots.source]
        if slots is not self._slots[-1]:
            left = min(left, max(0, quota - counts[source]))
        overrun = slots.overrun
        if left == 0 and not any(counts):  # the document was open when the mixture changed
            overrun = min(overrun, FIRST_OVERRUN)
        return rest if rest <= left + overrun else left

    def counts_after(self, tokens: int) -> list[int]:
        """Predict the counts after so many tokens, as if documents ended exactly where slots do."""
        counts = [0] * len(self._slots)
        for slots, offset in zip(self._slots, self._offsets, strict=True):
            left_in_slot = max(0, slots.length - (tokens + offset) % slots.period)
            due = round(_quota(slots, offset, tokens) - left_in_slot)
            counts[slots.source] = min(tokens, max(0, due))
            tokens -= counts[slots.source]
        return counts


def _quota(slots: Slots, offset: int, time: int) -> int:
    """Return the tokens in all the slots that have begun by this time. The first period was already `offset` along."""
    slots_begun = (time + offset) // slots.period + 1
    return round(slots_begun * slots.length - min(offset, slots.length))


def _is_due(slots: Slots, quota: int, taken: int) -> bool:
    """A lane's first document needs no margin, so that a source has its share of the lanes in the first step too."""
    margin = slots.margin if taken else 0
    return quota - taken > margin


def _phase(lane: int, lanes: int, priority: int) -> float:
    """Spread the lanes evenly over a period.

    A source of lower priority gets only the runs of lanes that the others leave. The multiples of an irrational number
    are evenly spread over any such run.
    """
    if priority == 0:
        return (lane + 0.5) / lanes
    laps, number = divmod(priority - 1, len(PRIMES))
    return (lane + 0.5) * (1 + math.sqrt(PRIMES[number])) / (2 + laps) % 1


class _Statistics(NamedTuple):
    """What the schedule needs to know of a source."""

    source: int
    share: float
    epoch: int  # one lane's tokens in an epoch
    lengths: list[int]  # a sample of its documents' lengths, none counted as longer than `epoch`

    @property
    def typical_length(self) -> float:
        return sum(self.lengths) / len(self.lengths)


@lru_cache(16)
def _slots_by_priority(mixture: Mixture, lanes: int) -> list[Slots]:
    sources = []
    for number, part in enumerate(mixture.parts):
        epoch = max(SHORTEST_PARTITION, part.corpus.tokens // lanes)
        lengths = [min(length, epoch) for length in part.corpus.lengths]
        sources.append(_Statistics(number, part.share, epoch, lengths))
    sources.sort(key=lambda source: -source.typical_length)

    all_slots = []
    harmless_overrun = sys.maxsize  # it moves no source by more than one lane, or by a small part of its share
    for priority, source in enumerate(sources):
        lower = sources[priority + 1 :]
        remaining_share = source.share + math.fsum(other.share for other in lower)
        share = source.share / remaining_share  # of the time that the higher priorities leave
        period = 1
        if lower:
            length = _slot_length(source, lower, remaining_share, lanes)
            period = max(1, round(length / share))
            harmless_overrun = min(harmless_overrun, max(period // lanes, int(length) // NEGLIGIBLE))
        overrun = max(harmless_overrun, 2 * source.epoch // LEEWAY_DIVISOR, SHORTEST_PARTITION)
        margin = min(_mean_overrun(source.lengths, overrun), int(share * period) // 2)
        all_slots.append(Slots(source.source, period, share * period, overrun, margin))
    return all_slots


def _slot_length(source: _Statistics, lower: list[_Statistics], remaining_share: float, lanes: int) -> float:
    """Choose the length of a source's slots.

    With long slots, few lanes at a time are finishing a document. But a lane falls behind in the other sources during
    its slot, and the lanes that meanwhile pass into the next epoch of those sources read repeats.
    """
    share = source.share / remaining_share
    wanted = source.typical_length * max(1, STAGGER_DOCUMENTS * share * lanes)
    harmless = min(other.epoch / other.share for other in lower) * remaining_share / NEGLIGIBLE
    length = min(wanted, max(harmless, NEGLIGIBLE * source.typical_length))
    return source.epoch / math.ceil(source.epoch / length)  # whole slots in an epoch, so that all lanes end it together


def _mean_overrun(lengths: list[int], overrun: int) -> int:
    """A slot ends at a random place in a document, which is finished only if that takes at most `overrun` tokens."""
    return sum(min(length, overrun) ** 2 // (2 * length) for length in lengths) // len(lengths)
