"""A pile: the documents that `longcarry shard` shuffles together, and makes durable together."""

import hashlib
import os
import random
import tempfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from longcarry.configs.files import move_into_place
from longcarry.data.formats.records import BadRecord, Record, decode_ids, decode_text, without_outer_eos
from longcarry.data.prepare.token_files import IDS, require_known_ids
from longcarry.data.shards.manifest import TOKEN, Shard
from longcarry.data.shards.writer import SHARD_TOKENS, ShardWriter
from longcarry.data.tokenizer import Tokenizer, Unencodable

SHUFFLE_TOKENS = SHARD_TOKENS

Outcome = np.ndarray | BadRecord | None  # of a record: its ids, its fault, or that it is blank


class Settings(NamedTuple):
    """All that decides the shards, beside the input and the tokenizer."""

    field: str = "text"
    member: str | None = None
    shard_tokens: int = SHARD_TOKENS
    shuffle: bool = False
    held_out: float = 0.0
    seed: int = 0
    ids: bool | None = None  # whether the records hold token ids; None if the user has not said

    @property
    def identity(self) -> tuple:
        """What a folder of shards records of them. Text gives the same shards whether or not it is said to be text."""
        return self._replace(ids=bool(self.ids))


class ShardGroup(BaseModel):
    records: int = 0
    skipped: int = 0
    is_last: bool = False  # of its part of the input
    train: list[Shard] = []
    validation: list[Shard] = []


def ids_of_records(tokenizer: Tokenizer, settings: Settings, records: list[Record]) -> list[bytes | BadRecord | None]:
    """As `tokenise_records`, where some records may hold their ids already."""
    texts = [] if settings.ids else [record for record in records if record.kind != IDS]
    tokenised = iter(tokenise_records(tokenizer, settings.field, texts))
    dtype = tokenizer.encode([""])[0].dtype
    return [
        _given_ids(record, settings.field, tokenizer, dtype) if settings.ids or record.kind == IDS else next(tokenised)
        for record in records
    ]


def _given_ids(record: Record, field: str, tokenizer: Tokenizer, dtype: np.dtype) -> bytes | BadRecord | None:
    if record.kind == IDS:
        return tokenizer.with_bos(np.frombuffer(record.data, TOKEN)).astype(dtype).tobytes()
    try:
        ids = without_outer_eos(decode_ids(record, field), tokenizer.eos_id)
    except BadRecord as error:
        return error
    require_known_ids(ids, tokenizer, record.where)
    if (ids == tokenizer.eos_id).any():
        return BadRecord(
            f"{record.where}: has an EOS inside, so it is no one document. "
            "If the records are packed windows, shard the documents that they were cut from"
        )
    return tokenizer.with_bos(ids).astype(dtype).tobytes() if len(ids) else None


def tokenise_records(tokenizer: Tokenizer, field: str, records: list[Record]) -> list[bytes | BadRecord | None]:
    """Runs in a worker. Ids go back as bytes, which pass between processes several times as fast as arrays."""
    texts: list[str | BadRecord | None] = []
    for record in records:
        try:
            texts.append(text if (text := decode_text(record, field)) and not text.isspace() else None)
        except BadRecord as error:
            texts.append(error)
    encoded = iter(tokenizer.try_encode([text for text in texts if isinstance(text, str)]))
    results: list[bytes | BadRecord | None] = []
    for record, read in zip(records, texts, strict=True):
        if not isinstance(read, str):
            results.append(read)
        elif isinstance(ids := next(encoded), Unencodable):
            results.append(BadRecord(f"{record.where}: {ids}"))
        else:
            results.append(ids.tobytes())
    return results


def write_group(
    outcomes: Iterator[Outcome], folder: Path, name: str, settings: Settings, on_bad: Callable[[BadRecord], None]
) -> ShardGroup:
    """Takes records until the pile is full, and leaves its shards in `folder`."""
    pile, size = ShardGroup(), settings.shard_tokens
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with (
            closing(ShardWriter(Path(scratch), f"train-{name}", size)) as train,
            closing(ShardWriter(Path(scratch), f"validation-{name}", size)) as validation,
        ):
            documents = _take(outcomes, pile, validation, settings, on_bad)
            for ids in _shuffled(documents, scratch, f"{settings.seed}/{name}") if settings.shuffle else documents:
                train.add(ids)
        for path in list(Path(scratch).iterdir()):
            move_into_place(path, folder / path.name)
    pile.train, pile.validation = train.shards, validation.shards
    return pile


def _take(
    outcomes: Iterator[Outcome],
    pile: ShardGroup,
    validation: ShardWriter,
    settings: Settings,
    on_bad: Callable[[BadRecord], None],
) -> Iterator[np.ndarray]:
    """The pile's documents to train on. The others are counted or held out on the way."""
    room, records = max(settings.shard_tokens, SHUFFLE_TOKENS * settings.shuffle), 0
    for outcome in outcomes:
        records += 1
        if isinstance(outcome, BadRecord):
            on_bad(outcome)
            pile.skipped += 1
        elif outcome is not None and settings.held_out and _draw(outcome, settings.seed) < settings.held_out:
            validation.add(outcome)
        elif outcome is not None:
            yield outcome
            if (room := room - len(outcome) - 1) <= 0:
                break
    pile.records, pile.is_last = records, room > 0


def _draw(ids: np.ndarray, seed: int) -> float:
    """From the content, so that copies of a document all fall on one side."""
    digest = hashlib.sha256(f"{seed}/".encode())
    digest.update(ids.data)
    return int.from_bytes(digest.digest()[:8]) / 2**64


def _shuffled(documents: Iterator[np.ndarray], folder: str, key: str) -> Iterator[np.ndarray]:
    """By way of a file, so that memory holds only their offsets."""
    with tempfile.TemporaryFile(dir=folder) as spool:
        ends = array("q", [0])
        for ids in documents:
            ends.append(ends[-1] + spool.write(np.ascontiguousarray(ids, TOKEN).data))
        spool.flush()
        order = array("q", range(len(ends) - 1))
        random.Random(key).shuffle(order)
        for number in order:
            yield np.frombuffer(os.pread(spool.fileno(), ends[number + 1] - ends[number], ends[number]), TOKEN)
