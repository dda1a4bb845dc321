"""Write a shard group: the documents that `longcarry shard` shuffles together, and saves in one step.

A finished group survives an interruption. It is usually one shard to train on, and a small one that is held out.
"""

import hashlib
import os
import random
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from longcarry.configs.files import move_into_place
from longcarry.data.formats.records import BadRecord
from longcarry.data.prepare.settings import Settings
from longcarry.data.shards.manifest import TOKEN, Shard
from longcarry.data.shards.writer import SHARD_TOKENS, ShardWriter

SHUFFLE_TOKENS = SHARD_TOKENS  # the least that is shuffled together, even if the shards are smaller

type Outcome = np.ndarray | BadRecord | None  # what became of a record: its ids, its fault, or None if it is blank
type OnBad = Callable[[BadRecord], None]


class ShardGroup(BaseModel):
    records: int = 0  # that it took from the input, including the blank and the bad
    skipped: int = 0
    is_last: bool = False  # whether it reached the end of its part of the input
    train: list[Shard] = []
    validation: list[Shard] = []


def write_group(outcomes: Iterator[Outcome], folder: Path, name: str, settings: Settings, on_bad: OnBad) -> ShardGroup:
    """Take outcomes until the group is full, and leave its shards in `folder`."""
    group = ShardGroup()
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        scratch = Path(temporary)
        with (
            closing(ShardWriter(scratch, f"train-{name}", settings.shard_tokens)) as train,
            closing(ShardWriter(scratch, f"validation-{name}", settings.shard_tokens)) as validation,
        ):
            documents = _training_documents(outcomes, group, validation, settings, on_bad)
            if settings.shuffle:
                documents = _shuffled(documents, scratch, f"{settings.seed}/{name}")
            for ids in documents:
                train.add(ids)
        for path in list(scratch.iterdir()):
            move_into_place(path, folder / path.name)
    group.train = train.shards
    group.validation = validation.shards
    return group


def _training_documents(
    outcomes: Iterator[Outcome], group: ShardGroup, validation: ShardWriter, settings: Settings, on_bad: OnBad
) -> Iterator[np.ndarray]:
    """Yield the group's documents to train on. Held-out ones go to `validation`, and the counts go to `group`."""
    room = settings.shard_tokens
    if settings.shuffle:
        room = max(room, SHUFFLE_TOKENS)
    records = 0
    for outcome in outcomes:
        records += 1
        if outcome is None:
            continue
        if isinstance(outcome, BadRecord):
            on_bad(outcome)
            group.skipped += 1
        elif _is_held_out(outcome, settings):
            validation.add(outcome)
        else:
            yield outcome
            room -= len(outcome) + 1
            if room <= 0:
                break
    group.records = records
    group.is_last = room > 0


def _is_held_out(ids: np.ndarray, settings: Settings) -> bool:
    """A hash of the content decides, so that all copies of a document fall on the same side."""
    if not settings.held_out:
        return False
    digest = hashlib.sha256(f"{settings.seed}/".encode())
    digest.update(ids.data)
    return int.from_bytes(digest.digest()[:8]) / 2**64 < settings.held_out


def _shuffled(documents: Iterator[np.ndarray], folder: Path, key: str) -> Iterator[np.ndarray]:
    """Shuffle through a temporary file, so that memory holds only the documents' offsets."""
    with tempfile.TemporaryFile(dir=folder) as spool:
        offsets = array("q", [0])
        for ids in documents:
            size = spool.write(np.ascontiguousarray(ids, TOKEN).data)
            offsets.append(offsets[-1] + size)
        spool.flush()
        order = array("q", range(len(offsets) - 1))
        random.Random(key).shuffle(order)
        for number in order:
            size = offsets[number + 1] - offsets[number]
            yield np.frombuffer(os.pread(spool.fileno(), size, offsets[number]), TOKEN)
