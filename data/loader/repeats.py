"""What share of a run's tokens it has read before, from the indexes alone."""

import numpy as np

from longcarry.data.loader.lanes import Lane
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.mixture_schedule import MixtureSchedule
from longcarry.data.loader.replay import IndexOnlyCorpus
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.manifest import END

SMALL_SHARE = 4096  # a lane's tokens in an epoch, below which they may differ from lane to lane by more than 1%


def tokens_by_lane(mixture: Mixture, lanes: int, tokens: int) -> np.ndarray:
    """[sources, lanes]: how many come from each source, once each lane has read so many tokens."""
    return np.array([MixtureSchedule(mixture, lane, lanes).counts_after(tokens) for lane in range(lanes)]).T


def repeats(mixture: Mixture, lanes: int, seed: int, tokens: int) -> list[float]:
    """By source, once each lane has read so many tokens."""
    shares = []
    for part, by_lane in zip(mixture.parts, tokens_by_lane(mixture, lanes, tokens), strict=True):
        is_small = part.corpus.tokens < lanes * SMALL_SHARE and by_lane.min() < 2 * SMALL_SHARE
        distinct = _counted(part.corpus, seed, by_lane) if is_small else _calculated(part.corpus, by_lane)
        shares.append(max(0.0, 1 - distinct / int(by_lane.sum())) if by_lane.any() else 0.0)
    return shares


def _calculated(corpus: Corpus, by_lane: np.ndarray) -> float:
    """The distinct tokens. Lanes never meet within an epoch, and one epoch's order says nothing of another's."""
    epochs = by_lane * (len(by_lane) / corpus.tokens)
    unread = 1.0
    for epoch in range(int(epochs.max()) + 1):
        unread *= 1 - float((epochs - epoch).clip(0, 1).mean())
        if unread < 1e-9:
            break
    return corpus.tokens * (1 - unread)


def _counted(corpus: Corpus, seed: int, by_lane: np.ndarray) -> int:
    """The distinct tokens, by following every lane until none is left unread."""
    outline = Mixture.of(IndexOnlyCorpus(corpus))
    unread = {shard.index: np.ones(shard.tokens, np.bool_) for shard in corpus.manifest.shards}
    distinct = 0
    for lane, tokens in enumerate(by_lane.tolist()):
        for _, (*_, span, number), first, size, _ in Lane(outline, lane, len(by_lane), seed).advance(tokens):
            assert span is not None
            begin = span.columns[END, number - span.first] - span.tokens[number - span.first] + first
            piece = unread[span.shard.index][begin : begin + size]
            distinct += int(np.count_nonzero(piece))
            piece[:] = False
            if distinct == corpus.tokens:
                return distinct
    return distinct
