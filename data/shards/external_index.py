"""Index another tool's tars into the cache, so that their documents can be read by offset as ours are."""

import logging
import zlib
from array import array
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ValidationError
from tqdm import tqdm

from longcarry.configs.files import atomic_file, write_atomically
from longcarry.data.files.storage import File, cache_folder, digest
from longcarry.data.files.workers import Workers, worker_count
from longcarry.data.formats.ids_as_text import refuse_ids_as_text
from longcarry.data.formats.records import BadRecord, Record, decode_ids, decode_text, without_outer_eos
from longcarry.data.formats.tars import MemberChoice, documents_in
from longcarry.data.shards.manifest import EXTERNAL_INDEX_ROWS, Shard, index_of
from longcarry.data.tokenizer import Tokenizer

INDEX_VERSION = 1
# The tokens in a shard of text are estimated. All three are counts of characters.
COUNTED_IN_FULL = 2**16  # at the shard's beginning
SAMPLE = 500  # after those, so many are tokenised
STRIDE = 25_000  # out of every so many


class Decoding(NamedTuple):
    """How a sample becomes tokens. The values, in this order, go into the names of cached indexes."""

    choice: MemberChoice
    field: str
    is_text: bool
    is_packed: bool  # whether a sample is a packed sequence with its own EOS ids; the config calls these `windows`
    is_stated: bool  # whether the user said that it is text or ids

    def ids_of(self, record: Record, eos: int) -> np.ndarray:
        ids = decode_ids(record, self.field)
        return ids if self.is_packed else without_outer_eos(ids, eos)


class TarIndex(BaseModel):
    """What the cache records of one tar."""

    shard: Shard | None  # None if the tar has only blank documents
    has_eos: bool
    unencodable: str | None = None  # a message on the first text that the tokenizer cannot spell


def index_tars(tars: list[File], decoding: Decoding, tokenizer: Tokenizer) -> list[TarIndex]:
    """Return an index for each tar. A new one is cached as soon as it is made, so an interruption loses little."""
    cache = cache_folder()
    indexes = {}
    tasks = []
    for tar in tars:
        stem = cache / digest(INDEX_VERSION, tar, decoding, tokenizer.fingerprint, tokenizer.eos_id)
        cached = _read_cached(stem)
        if cached:
            indexes[tar] = cached
        else:
            tasks.append((tar, stem))
    if tasks:
        size = sum(tar.size for tar, _ in tasks)
        logging.getLogger(__name__).warning(
            f"indexing {len(tasks):,} tars, {size / 2**20:,.0f} MiB, once, into {cache}"
        )
        processes = min(len(tasks), worker_count(size))
        with (
            closing(Workers(partial(_index_tar, decoding, tokenizer), processes)) as workers,
            tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar,
        ):
            for (tar, _), index in zip(tasks, workers.map(tasks), strict=True):
                indexes[tar] = index
                bar.update(tar.size)
    return [indexes[tar] for tar in tars]


def _read_cached(stem: Path) -> TarIndex | None:
    """Return None if the tar is not indexed, or if the cache has been moved or has lost one of the tar's files."""
    try:
        index = TarIndex.model_validate_json(stem.with_suffix(".json").read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    if index.shard is None:
        return index
    for path in (Path(index.shard.index), Path(index.shard.file)):
        belongs_in_cache = path.name.startswith(stem.name)
        if belongs_in_cache and not (path.parent == stem.parent and path.exists()):
            return None
    return index


def _index_tar(decoding: Decoding, tokenizer: Tokenizer, task: tuple[File, Path]) -> TarIndex:
    """Read one tar through, in a worker. A compressed tar allows no ranged read, so its documents are copied out."""
    tar, stem = task
    counter = _TokenCounter(decoding, tokenizer)
    columns = array("q")
    tokens = 0
    copy_path = stem.with_suffix(".members")
    with atomic_file(copy_path) if tar.compression else nullcontext() as copy:
        for member in documents_in(tar, decoding.choice, decoding.field):
            record = member.record
            if tokens == 0 and decoding.is_text and not decoding.is_stated:
                refuse_ids_as_text(decode_text(record, decoding.field), record.where)
            count = counter.count(record)
            if count == 0:
                continue
            tokens += count
            offset = member.offset
            if copy:
                offset = copy.tell()
                copy.write(record.data)
            checksum = zlib.crc32(record.data) ^ tokens  # with the count mixed in, it detects damage to that too
            columns.extend((offset, tokens, checksum, len(record.data)))

    shard = None
    if tokens:
        stored = File.at(str(copy_path)) if tar.compression else tar
        shard = _save_index(index_of(columns, EXTERNAL_INDEX_ROWS), stem.with_suffix(".index.npy"), stored, tokens)
    index = TarIndex(shard=shard, has_eos=counter.has_eos, unencodable=counter.unencodable)
    write_atomically(stem.with_suffix(".json"), index.model_dump_json().encode())
    return index


def _save_index(index: np.ndarray, path: Path, stored: File, tokens: int) -> Shard:
    with atomic_file(path) as file:
        np.save(file, index)
    return Shard(
        file=stored.path,
        index=str(path),
        bytes=stored.size,
        documents=index.shape[1],
        tokens=tokens,
        index_crc32=zlib.crc32(index.data),
    )


class _TokenCounter:
    """Checks one shard's records, and counts the tokens that a lane will get from each."""

    def __init__(self, decoding: Decoding, tokenizer: Tokenizer) -> None:
        self.has_eos = False
        self.unencodable: str | None = None
        self._decoding = decoding
        self._tokenizer = tokenizer
        self._characters_seen = 0
        self._tokens_per_byte = 0.0

    def count(self, record: Record) -> int:
        """The count includes the EOS that a lane adds to a document. It is 0 for a blank record."""
        return self._count_text(record) if self._decoding.is_text else self._count_ids(record)

    def _count_text(self, record: Record) -> int:
        text = decode_text(record, self._decoding.field)
        if not text.strip():
            return 0
        if not self.unencodable:
            fault = self._tokenizer.codec.find_fault(text)
            if fault:
                self.unencodable = f"{record.where}: {fault}"
        return self._estimate(text) + 1

    def _count_ids(self, record: Record) -> int:
        eos = self._tokenizer.eos_id
        ids = self._decoding.ids_of(record, eos)
        if len(ids) == 0:
            return 0
        self._tokenizer.require_known_ids(ids, record.where)
        if eos in ids:
            self.has_eos = True
        if self._decoding.is_packed:
            return len(ids)
        if self.has_eos:
            raise BadRecord(f"{record.where}: has an EOS inside, so it is no one document; set the source's `windows`")
        return len(ids) + 1

    def _estimate(self, text: str) -> int:
        """Tokenising everything would take as long as sharding, so a sample gives the rate until the next sample."""
        first_sample = -self._characters_seen % STRIDE
        self._characters_seen += len(text)
        if self._characters_seen <= COUNTED_IN_FULL:
            samples = [text]
        else:
            latest = max(0, len(text) - SAMPLE)
            begins = [min(begin, latest) for begin in range(first_sample, len(text), STRIDE)]
            samples = [text[begin : begin + SAMPLE] for begin in begins]
        if samples:
            tokens = sum(len(self._tokenizer.codec.encode_lossy(sample)) for sample in samples)
            self._tokens_per_byte = tokens / len("".join(samples).encode())
        return round(len(text.encode()) * self._tokens_per_byte)
