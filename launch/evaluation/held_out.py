"""The loss on held-out documents, in all and by position."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from longcarry.data.loader.batches import MicroBatch, pack
from longcarry.data.loader.lanes import Lane
from longcarry.data.loader.mixture import Mixture
from longcarry.data.shards.corpus import Corpus
from longcarry.launch.evaluation.scorer import Scorer
from longcarry.model.memories import has_recurrent_state

BUCKETS = 64
LARGEST_EXPONENT = 700  # a float overflows soon above exp(700)


class Sums(NamedTuple):
    """Each is by the bit length of a target's position in its document: 0, 1, 2 to 3, 4 to 7, and so on.

    In a part of a document, positions count from the part's start, since the model has seen nothing before it.
    """

    tokens: np.ndarray
    bytes: np.ndarray
    loss: np.ndarray
    cleared_loss: np.ndarray  # with the recurrent states cleared once a window
    past_window: np.ndarray  # the tokens that this clearing can affect

    def figures(self) -> dict[str, float]:
        tokens, size, loss, cleared_loss, past_window = (float(sums.sum()) for sums in self)
        return {
            "tokens": int(tokens),
            "loss": loss / tokens,
            "perplexity": math.exp(min(loss / tokens, LARGEST_EXPONENT)),
            "bits_per_byte": loss / math.log(2) / size if size else math.nan,
            "memory_gain": (cleared_loss - loss) / tokens,
            "share_past_window": past_window / tokens,
        }

    def by_position(self) -> list[dict[str, float]]:
        points = []
        for bits in np.flatnonzero(self.tokens).tolist():
            tokens = int(self.tokens[bits])
            point = {
                "from": 2**bits // 2,
                "to": 2**bits - 1,
                "tokens": tokens,
                "loss": float(self.loss[bits]) / tokens,
                "cleared_loss": float(self.cleared_loss[bits]) / tokens,
            }
            points.append(point)
        return points


def measure(scorer: Scorer, corpus: Corpus, token_bytes: np.ndarray, limit: int | None) -> Sums:
    """The same tokens each time, whatever the seed and the ranks. Each counts once, and all begin from zero state."""
    sums = np.zeros((len(Sums._fields), BUCKETS))
    chunks_a_lane = math.ceil(limit / (scorer.lanes * scorer.chunk)) if limit else None
    for group in scorer.layout.groups:
        chunks = _chunks(scorer, corpus, group, chunks_a_lane * scorer.chunk if chunks_a_lane else None)
        for chunk_sums in _sums(scorer, islice(chunks, chunks_a_lane), corpus.manifest.tokenizer.eos_id, token_bytes):
            sums += chunk_sums
    return Sums(*scorer.ranks.all_reduce_sum(sums).cpu().numpy())


def _sums(scorer: Scorer, chunks: Iterator[MicroBatch], eos: int, token_bytes: np.ndarray) -> Iterator[Sums]:
    """For each chunk of one group of lanes."""
    can_be_cleared = has_recurrent_state(scorer.model)
    state = scorer.zero_state()
    cleared_state = scorer.zero_state() if can_be_cleared else state
    t = np.arange(scorer.chunk)
    read = np.zeros((scorer.layout.rows, 1), np.int64)  # the tokens of each document up to and including this one
    for micro in chunks:
        loss, _, state = scorer.score(micro, state)
        cleared_loss = loss
        if can_be_cleared:
            cleared_loss, _, cleared_state = scorer.score(micro, cleared_state, reset_every_window=True)
        latest_start = np.maximum.accumulate(np.where(micro.starts, t, -read[:, -1:]), 1)
        read = t + 1 - latest_start
        counted = micro.targets >= 0
        target_position = np.where(micro.tokens == eos, 0, read)
        _, bucket = np.frexp(target_position[counted])
        yield Sums(
            tokens=np.bincount(bucket, minlength=BUCKETS),
            bytes=np.bincount(bucket, token_bytes[micro.targets[counted]], BUCKETS),
            loss=np.bincount(bucket, loss[counted], BUCKETS),
            cleared_loss=np.bincount(bucket, cleared_loss[counted], BUCKETS),
            past_window=np.bincount(bucket, read[counted] > scorer.model.window, BUCKETS),
        )


def _chunks(scorer: Scorer, corpus: Corpus, group: range, limit: int | None) -> Iterator[MicroBatch]:
    """Until no rank has a target left, since ZeRO-3 needs every rank in every pass."""
    lanes = [Lane(Mixture.of(corpus), lane, scorer.lanes, seed=0, held_out=True, limit=limit) for lane in group]
    while True:
        micro = pack(lanes, scorer.layout.rows, scorer.chunk)
        has_targets = (micro.targets >= 0).any()
        if not scorer.ranks.all_reduce_max(int(has_targets)):
            return
        yield micro
