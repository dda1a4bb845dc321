"""How often the model recalls a key, by how far behind it lies."""

from collections.abc import Iterator, Sequence
from itertools import batched, product

import numpy as np

from longcarry.data.loader.batches import MicroBatch, pack
from longcarry.data.prepare.recall import KEYS, Recall
from longcarry.launch.evaluation.scorer import Scorer

PHASES = 4  # trials for each key, at distances one apart, so that the question meets the filler at several points
TRIALS = PHASES * len(KEYS)


def probe(scorer: Scorer, task: Recall, distance: int) -> dict[str, float]:
    ranks = scorer.ranks
    rows = scorer.layout.rows
    trials = [(key, distance + phase) for phase, key in product(range(PHASES), range(len(KEYS)))]
    longest = max(len(task.document(key, distance + PHASES - 1)) for key in range(len(KEYS)))
    totals = np.zeros(2)
    for round_of_trials in batched(trials, ranks.size * rows):
        own_trials = round_of_trials[ranks.rank * rows : (ranks.rank + 1) * rows]
        documents = [task.document(*trial) for trial in own_trials]
        state = scorer.zero_state()
        for micro in _chunks(documents, rows, scorer.chunk, longest):
            losses, is_likeliest, state = scorer.score(micro, state)
            totals += [losses.sum(), is_likeliest.sum()]
    loss, accuracy = (ranks.all_reduce_sum(totals) / TRIALS).tolist()
    return {"distance": distance, "accuracy": accuracy, "loss": loss}


def _chunks(documents: Sequence[np.ndarray], rows: int, chunk: int, longest: int) -> Iterator[MicroBatch]:
    """One document in each row, with its answer as the only target."""
    for begin in range(0, longest - 1, chunk):
        micro = pack([], rows, chunk)
        for row, document in enumerate(documents):
            part = document[:-1][begin : begin + chunk]
            micro.tokens[row, : len(part)] = part
            micro.starts[row, : len(part)] = False
            if begin == 0:
                micro.starts[row, 0] = True
            if begin <= len(document) - 2 < begin + chunk:
                micro.targets[row, len(part) - 1] = document[-1]
        yield micro
