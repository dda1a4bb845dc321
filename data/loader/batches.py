"""Cut the lanes into micro-batches, one step ahead of training."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, count
from typing import NamedTuple

import numpy as np

from longcarry.configs.data import DataConfig
from longcarry.data.loader.lanes import MASKED, Cursor, Lane
from longcarry.data.loader.layout import Layout
from longcarry.data.loader.mixture import Mixture


class MicroBatch(NamedTuple):
    """Three arrays of the shape [rows, chunk], where `chunk` is the sequence length."""

    tokens: np.ndarray
    starts: np.ndarray  # True at a document boundary, before which the model's state is reset
    targets: np.ndarray  # the next token, or MASKED


class Batch(NamedTuple):
    """One rank's part of a step."""

    groups: list[list[MicroBatch]]  # by group of lanes, then by chunk; in a ring, this rank's piece of each round
    cursors: dict[int, Cursor]  # by lane, as they stand after this step


def pack(lanes: Sequence[Lane], rows: int, chunk: int) -> MicroBatch:
    """Read the next chunk of each lane. Spare rows hold one-token documents, the cheapest kind, with no target."""
    shape = (rows, chunk)
    batch = MicroBatch(np.zeros(shape, np.int64), np.ones(shape, np.bool_), np.full(shape, MASKED, np.int64))
    for row, lane in enumerate(lanes):
        lane.read(batch.tokens[row], batch.starts[row], batch.targets[row])
    return batch


def _own_piece(lanes: Sequence[Lane], layout: Layout, chunk: int) -> MicroBatch:
    """Every rank of a ring reads the whole round, so that its lanes stay in step with the others'."""
    split = layout.split
    chunks = [pack(lanes, layout.rows, chunk) for _ in range(split.chunks)]
    own_chunk, own_piece = divmod(split.place, split.pieces)
    if split.pieces == 1:
        return chunks[own_chunk]
    return MicroBatch._make(np.split(array, split.pieces, 1)[own_piece].copy() for array in chunks[own_chunk])


def batches(
    mixture: Mixture, data: DataConfig, seed: int, layout: Layout, cursors: Mapping[int, Cursor], step: int = 0
) -> Iterator[Batch]:
    """Yield the steps after `step`, without end. A thread reads the next step while the caller trains on this one."""
    lanes = {}
    for number in chain.from_iterable(layout.groups):
        lanes[number] = Lane(mixture, number, data.lanes, seed, cursors.get(number))

    def read(step: int) -> Batch:
        groups = []
        for numbers in layout.groups:
            group = [lanes[number] for number in numbers]
            rounds = layout.split.rounds(data.chunks_at(step))
            groups.append([_own_piece(group, layout, data.chunk) for _ in range(rounds)])
        return Batch(groups, {number: lane.cursor for number, lane in lanes.items()})

    with ThreadPoolExecutor(1, "prefetch") as prefetcher:
        pending = prefetcher.submit(read, step + 1)
        for next_step in count(step + 2):
            batch = pending.result()
            pending = prefetcher.submit(read, next_step)
            yield batch
