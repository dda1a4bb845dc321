"""How often the model recalls a key, by how far behind it lies."""

from collections.abc import Iterator, Sequence

import numpy as np

from longcarry.data.loader.batches import MicroBatch, pack
from longcarry.data.prepare.recall import KEYS, Recall
from longcarry.launch.evaluation.scorer import Scorer

PHASES = 4  # trials a key, each a few tokens further back, so that the question meets the filler at several points
TRIALS = PHASES * len(KEYS)


def probe(scorer: Scorer, task: Recall, distance: int) -> dict[str, float]:
    trials = [(key, distance + phase) for phase in range(PHASES) for key in range(len(KEYS))]
    ranks, rows, total = scorer.ranks, scorer.layout.rows, np.zeros(2)
    longest = max(len(task.document(key, distance + PHASES - 1)) for key in range(len(KEYS)))
    for first in range(0, len(trials), ranks.size * rows):
        documents = [task.document(*trial) for trial in trials[first + ranks.rank * rows :][:rows]]
        for _, scores in scorer.scores(_chunks(documents, rows, scorer.chunk, longest), False):
            total += scores[0].sum((1, 2))
    loss, accuracy = (ranks.all_reduce_sum(total) / TRIALS).tolist()
    return {"distance": distance, "accuracy": accuracy, "loss": loss}


def _chunks(documents: Sequence[np.ndarray], rows: int, chunk: int, longest: int) -> Iterator[MicroBatch]:
    """A document a row, with its answer as the only target."""
    for begin in range(0, longest - 1, chunk):
        micro = pack([], rows, chunk)
        for row, document in enumerate(documents):
            part = document[:-1][begin : begin + chunk]
            micro.tokens[row, : len(part)] = part
            micro.starts[row, begin == 0 : len(part)] = False
            if begin <= len(document) - 2 < begin + chunk:
                micro.targets[row, len(part) - 1] = document[-1]
        yield micro
