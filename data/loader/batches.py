"""Pack lanes into micro-batches, a step ahead of training."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import numpy as np

from longcarry.configs.data import DataConfig
from longcarry.data.loader.lanes import MASKED, Cursor, Lane
from longcarry.data.loader.layout import Layout
from longcarry.data.loader.mixture import Mixture


class MicroBatch(NamedTuple):
    """Three [rows, chunk] arrays."""

    tokens: np.ndarray
    starts: np.ndarray
    targets: np.ndarray


class Batch(NamedTuple):
    """One rank's part of a step."""

    groups: list[list[MicroBatch]]  # by group of lanes, then by chunk
    cursors: dict[int, Cursor]  # by lane, as they stand after this step


def pack(lanes: Sequence[Lane], rows: int, chunk: int) -> MicroBatch:
    """The next chunk of each lane. The rest is filler: one-token documents, the cheapest kind, with no target."""
    shape = (rows, chunk)
    batch = MicroBatch(np.zeros(shape, np.int64), np.ones(shape, np.bool_), np.full(shape, MASKED, np.int64))
    for row, lane in enumerate(lanes):
        lane.read(batch.tokens[row], batch.starts[row], batch.targets[row])
    return batch


def batches(
    mixture: Mixture, data: DataConfig, seed: int, layout: Layout, cursors: Mapping[int, Cursor], step: int = 0
) -> Iterator[Batch]:
    """The steps after `step`, without end. A background thread reads the next while the caller trains on this one."""
    groups = [[Lane(mixture, lane, data.lanes, seed, cursors.get(lane)) for lane in group] for group in layout.groups]

    def read(step: int) -> Batch:
        packed = [[pack(group, layout.rows, data.chunk) for _ in range(data.chunks_at(step))] for group in groups]
        return Batch(packed, {lane.lane: lane.cursor for group in groups for lane in group})

    with ThreadPoolExecutor(1, "prefetch") as reader:
        ahead = reader.submit(read, step + 1)
        for following in count(step + 2):
            batch, ahead = ahead.result(), reader.submit(read, following)
            yield batch
