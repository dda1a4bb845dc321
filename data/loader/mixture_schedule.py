"""When a lane reads which source of a mixture.

A lane reads a source in shifts, one a period, and the lanes' periods are evenly staggered. So at any time the source
has its share of the lanes, and over a period it has its share of each lane's tokens.

The source with the longest documents has the first claim. The next has its shifts in the time that is left, and so on;
the last takes the rest. Time is the lane's count of tokens, so a rota needs nothing but the lane's own cursor.
"""

import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.samplers import LEEWAY, SHORTEST_STRETCH

HANDOVER = 4  # documents that a lane reads, between one lane's coming on shift and the next one's
GRAIN = 16  # how many times smaller one length must be than another, not to matter beside it
FIRST_OVERRUN = 1024  # tokens of a document that are still read after the mixture has changed
SURDS = (5, 2, 3, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53)


class Shifts(NamedTuple):
    """Those of one source. They count only its tokens and those of the sources with a later claim."""

    source: int  # its place in the mixture
    period: int
    length: float
    overrun: int  # tokens that a document may go on past a shift's end; one that needs more waits for the next shift
    margin: int  # no document begins this near the end, which makes up for the mean overrun


class MixtureSchedule:
    """One lane's. `counts` are the tokens that it has had from each source, since the mixture began."""

    def __init__(self, mixture: Mixture, lane: int, lanes: int, earlier: Sequence[int] = ()) -> None:
        """`earlier` is what the mean lane had from each source in earlier mixtures."""
        self._shifts = _shifts(mixture, lanes)
        self._offsets = []  # how far along each period is, at the start
        for claim, shifts in enumerate(self._shifts):
            # In a new mixture, the lanes that are next to end a shift stay so. Thus those that are behind go first.
            periods = earlier[shifts.source] / shifts.length if earlier else 0
            phase = _phase(lane, lanes, claim) + periods + shifts.length / shifts.period
            self._offsets.append(int(phase % 1 * shifts.period))

    def source(self, counts: Sequence[int]) -> int:
        """The source of the next document."""
        time = sum(counts)
        for shifts, offset in zip(self._shifts[:-1], self._offsets, strict=False):
            if _is_due(shifts, _quota(shifts, offset, time), counts[shifts.source]):
                return shifts.source
            time -= counts[shifts.source]
        return self._shifts[-1].source

    def allowed(self, counts: Sequence[int], source: int, rest: int) -> int:
        """How much may be read now, of a document of that source that has `rest` tokens to go."""
        time = sum(counts)
        left = sys.maxsize  # until its shift ends, or that of a source with an earlier claim begins
        for shifts, offset in zip(self._shifts, self._offsets, strict=True):
            quota = _quota(shifts, offset, time)
            if shifts.source == source:
                break
            is_due = _is_due(shifts, quota, counts[shifts.source])
            left = min(left, 0 if is_due else shifts.period - (time + offset) % shifts.period)
            time -= counts[shifts.source]
        if shifts is not self._shifts[-1]:
            left = min(left, max(0, quota - counts[source]))
        overrun = shifts.overrun if left or any(counts) else min(shifts.overrun, FIRST_OVERRUN)
        return rest if rest <= left + overrun else left

    def counts_after(self, tokens: int) -> list[int]:
        """What they would be if documents ended where shifts do."""
        counts = [0] * len(self._shifts)
        for shifts, offset in zip(self._shifts, self._offsets, strict=True):
            to_come = max(0, shifts.length - (tokens + offset) % shifts.period)
            counts[shifts.source] = min(tokens, max(0, round(_quota(shifts, offset, tokens) - to_come)))
            tokens -= counts[shifts.source]
        return counts


def _quota(shifts: Shifts, offset: int, time: int) -> int:
    """The tokens of all the shifts that have begun. Each period opens with one, and the first was `offset` along."""
    return round(((time + offset) // shifts.period + 1) * shifts.length - min(offset, shifts.length))


def _is_due(shifts: Shifts, quota: int, had: int) -> bool:
    """A lane's first document needs no margin, so that the first step has its share of the lanes."""
    return quota - had > (shifts.margin if had else 0)


def _phase(lane: int, lanes: int, claim: int) -> float:
    """Even over the lanes. Multiples of a surd are even over any run of lanes too, as an earlier claim leaves them."""
    if claim == 0:
        return (lane + 0.5) / lanes
    laps, number = divmod(claim - 1, len(SURDS))
    return (lane + 0.5) * (1 + math.sqrt(SURDS[number])) / (2 + laps) % 1


@lru_cache(16)
def _shifts(mixture: Mixture, lanes: int) -> list[Shifts]:
    """In the order of their claims."""
    shares = [part.share for part in mixture.parts]
    epochs = [max(SHORTEST_STRETCH, part.corpus.tokens // lanes) for part in mixture.parts]  # a lane's tokens in one
    samples = [[min(one, epochs[n]) for one in part.corpus.lengths] for n, part in enumerate(mixture.parts)]
    typical = [sum(sample) / len(sample) for sample in samples]
    order = sorted(range(len(shares)), key=lambda source: -typical[source])
    made = []
    bearable = sys.maxsize  # an overrun that moves no source by more than a lane, or by a small part of its share
    for claim, source in enumerate(order):
        later = order[claim + 1 :]
        rest = math.fsum(shares[other] for other in later)
        share = shares[source] / (shares[source] + rest)
        period = 1
        if later:
            # In long shifts, few lanes at a time are finishing a document. But a lane on shift falls behind in the
            # other sources, and the lanes that pass early into the next epoch of these read repeats.
            wanted = typical[source] * max(1, HANDOVER * share * lanes)
            harmless = min(epochs[other] / shares[other] for other in later) * (shares[source] + rest) / GRAIN
            length = min(wanted, max(harmless, GRAIN * typical[source]))
            length = epochs[source] / math.ceil(epochs[source] / length)  # so that all lanes end its epoch together
            period = max(1, round(length / share))
            bearable = min(bearable, max(period // lanes, int(length) // GRAIN))
        overrun = max(bearable, 2 * epochs[source] // LEEWAY, SHORTEST_STRETCH)
        mean_overrun = sum(min(one, overrun) ** 2 // (2 * one) for one in samples[source]) // len(samples[source])
        made.append(Shifts(source, period, share * period, overrun, min(mean_overrun, int(share * period) // 2)))
    return made
