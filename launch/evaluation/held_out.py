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

BUCKETS = 64


class Sums(NamedTuple):
    """Each by the bit length of a target's position in its document: 0, 1, 2 to 3, 4 to 7, and so on.

    In a part of a document, positions count from the part's start, since the model has seen nothing before it.
    """

    tokens: np.ndarray
    bytes: np.ndarray
    loss: np.ndarray
    cleared_loss: np.ndarray  # with the recurrent states cleared once a window
    past_window: np.ndarray  # the tokens that this clearing can touch

    def figures(self) -> dict[str, float]:
        tokens, size, loss, cleared, past_window = (float(sums.sum()) for sums in self)
        return {
            "tokens": int(tokens),
            "loss": loss / tokens,
            "perplexity": math.exp(min(loss / tokens, 700)),
            "bits_per_byte": loss / math.log(2) / size if size else math.nan,
            "memory_gain": (cleared - loss) / tokens,
            "share_past_window": past_window / tokens,
        }

    def by_position(self) -> list[dict[str, float]]:
        return [
            {"from": 2**bits // 2, "to": 2**bits - 1, "tokens": int(tokens), "loss": loss / tokens}
            | {"cleared_loss": cleared / tokens}
            for bits, (tokens, _, loss, cleared, _) in enumerate(np.stack(self, 1).tolist())
            if tokens
        ]


def measure(scorer: Scorer, corpus: Corpus, token_bytes: np.ndarray, limit: int | None) -> Sums:
    """The same tokens each time, whatever the seed and the ranks, each counted once, from a state of their own."""
    sums, eos, t = np.zeros((len(Sums._fields), BUCKETS)), corpus.manifest.tokenizer.eos_id, np.arange(scorer.chunk)
    passes = (False, True) if scorer.model.has_memory else (False,)
    chunks_a_lane = limit and -(-limit // (scorer.lanes * scorer.chunk))
    for group in scorer.layout.groups:
        read = np.zeros((scorer.layout.rows, 1), np.int64)  # the tokens of each document up to this one
        chunks = islice(_chunks(scorer, corpus, group, chunks_a_lane and chunks_a_lane * scorer.chunk), chunks_a_lane)
        for micro, scores in scorer.scores(chunks, *passes):
            read = t + 1 - np.maximum.accumulate(np.where(micro.starts, t, -read[:, -1:]), 1)
            counted = micro.targets >= 0
            bucket = np.frexp(np.where(micro.tokens == eos, 0, read)[counted])[1]
            terms = None, token_bytes[micro.targets[counted]], scores[0, 0][counted], scores[-1, 0][counted]
            sums += [np.bincount(bucket, term, BUCKETS) for term in (*terms, read[counted] > scorer.model.window)]
    return Sums(*scorer.ranks.all_reduce_sum(sums).cpu().numpy())


def _chunks(scorer: Scorer, corpus: Corpus, group: range, limit: int | None) -> Iterator[MicroBatch]:
    lanes = [Lane(Mixture.of(corpus), lane, scorer.lanes, seed=0, held_out=True, limit=limit) for lane in group]
    while True:
        micro = pack(lanes, scorer.layout.rows, scorer.chunk)
        if not scorer.ranks.all_reduce_max(int((micro.targets >= 0).any())):  # ZeRO-3 needs every rank in every pass
            return
        yield micro
