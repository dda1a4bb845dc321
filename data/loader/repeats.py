"""Predict what share of a run's tokens will be repeats, from the indexes alone."""

import numpy as np

from longcarry.data.loader.lanes import Lane
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.mixture_schedule import MixtureSchedule
from longcarry.data.loader.replay import IndexOnlyCorpus
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.manifest import END

SMALL_SHARE = 4096  # with fewer tokens a lane in an epoch, the lanes' shares may differ by more than 1%


def tokens_by_lane(mixture: Mixture, lanes: int, tokens: int) -> np.ndarray:
    """Return a [sources, lanes] array of the tokens from each source, once each lane has read so many in all."""
    return np.array([MixtureSchedule(mixture, lane, lanes).counts_after(tokens) for lane in range(lanes)]).T


def repeats(mixture: Mixture, lanes: int, seed: int, tokens: int) -> list[float]:
    """Return each source's share of repeats, once each lane has read so many tokens in all."""
    shares = []
    for part, by_lane in zip(mixture.parts, tokens_by_lane(mixture, lanes, tokens), strict=True):
        is_small = part.corpus.tokens < lanes * SMALL_SHARE and by_lane.min() < 2 * SMALL_SHARE
        distinct = _count_distinct(part.corpus, seed, by_lane) if is_small else _estimate_distinct(part.corpus, by_lane)
        total = int(by_lane.sum())
        shares.append(max(0.0, 1 - distinct / total) if total else 0.0)
    return shares


def _estimate_distinct(corpus: Corpus, by_lane: np.ndarray) -> float:
    """Lanes never overlap within an epoch, and the epochs' orders are independent, so the unread shares multiply."""
    epochs = by_lane * (len(by_lane) / corpus.tokens)
    unread = 1.0
    for epoch in range(int(epochs.max()) + 1):
        read_in_epoch = float((epochs - epoch).clip(0, 1).mean())
        unread *= 1 - read_in_epoch
        if unread < 1e-9:
            break
    return corpus.tokens * (1 - unread)


def _count_distinct(corpus: Corpus, seed: int, by_lane: np.ndarray) -> int:
    """Follow every lane through a small corpus, and mark each token that it reads."""
    mixture = Mixture.of(IndexOnlyCorpus(corpus))
    unread = {shard.index: np.ones(shard.tokens, np.bool_) for shard in corpus.manifest.shards}
    distinct = 0
    for lane, tokens in enumerate(by_lane.tolist()):
        for _, excerpt, first, size, _ in Lane(mixture, lane, len(by_lane), seed).advance(tokens):
            span = excerpt.span
            assert span is not None  # the lane is not held out
            column = excerpt.number - span.first
            begin = span.columns[END, column] - span.tokens[column] + first
            flags = unread[span.shard.index][begin : begin + size]
            distinct += int(np.count_nonzero(flags))
            flags[:] = False
            if distinct == corpus.tokens:
                return distinct
    return distinct
