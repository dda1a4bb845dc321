"""Other tools' WebDataset shards as a corpus: indexed once, into the cache, and read where they are."""

import logging
import zlib
from array import array
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ValidationError
from tqdm import tqdm

from longcarry.configs.data import Source, is_url
from longcarry.configs.errors import UserError
from longcarry.configs.files import atomic_file, write_atomically
from longcarry.data.files.storage import File, cache_folder, digest, read_range
from longcarry.data.files.workers import Workers, worker_count
from longcarry.data.formats.ids_as_text import refuse_ids_as_text
from longcarry.data.formats.records import BadRecord, Record, decode, decode_ids, decode_text, without_outer_eos
from longcarry.data.formats.tars import Choice, choose_members, documents_in, first_records
from longcarry.data.prepare.token_files import require_known_ids
from longcarry.data.shards.corpus import Corpus, Document, Span
from longcarry.data.shards.manifest import CRC, END, SIZE, Manifest, Shard
from longcarry.data.shards.writer import index_of
from longcarry.data.tokenizer import Tokenizer, Unencodable, load_tokenizer

INDEX_VERSION = 1
COUNTED_IN_FULL, SAMPLE, STRIDE = 2**16, 500, 25_000  # characters of a shard's text, by which its tokens are estimated
TOKENS_WITHOUT_EOS = 1_000_000  # in windows, more than is plausible


class Reading(NamedTuple):
    """How a sample becomes tokens."""

    choice: Choice
    field: str
    is_text: bool
    windows: bool
    is_stated: bool  # whether the user said that it is text or ids


class Indexed(BaseModel):
    shard: Shard | None  # None if the tar has only blank documents
    has_eos: bool
    unencodable: str | None = None  # the first text that the tokenizer cannot spell


class ExternalCorpus(Corpus):
    """Its index gives whole members, and a shard's `file` and `index` are full paths."""

    index_rows = 4
    unencodable: str | None = None

    def __init__(self, name: str, lanes: int, shards: dict[str, Shard], reading: Reading, tokenizer: Tokenizer) -> None:
        # The same members can be read in several ways, so the way is part of what a checkpoint records.
        way = zlib.crc32(repr((reading.field, reading.windows)).encode())
        fields = {"tokenizer": tokenizer._asdict(), "shards": list(shards.values()), "reading": way}
        super().__init__(name, lanes, Manifest.model_validate(fields))
        self.reading, self.tokenizer = reading, tokenizer
        self.is_packed, self.holds_text = reading.windows, reading.is_text
        self.is_remote = any(is_url(shard.file) for shard in shards.values())
        self._tars = {shard.index: tar for tar, shard in shards.items()}

    def path_of(self, shard: Shard) -> str:
        return shard.file

    def name_of(self, shard: Shard) -> str:
        return self._tars[shard.index]

    def index_path_of(self, shard: Shard) -> str:
        return shard.index

    def tokenizer_files(self) -> dict[str, bytes]:
        return self.tokenizer.files

    def documents(self, span: int | Span) -> list[Document]:
        located = self.locate(span)
        records = [Record(located.shard.file, self.reading.choice.kind, data) for data in self.checked(located)]
        if self.holds_text:
            return self._tokenised(located, [decode_text(record, self.reading.field) for record in records])
        return [_ids(record, self.reading, self.tokenizer.eos_id) for record in records]

    def _tokenised(self, span: Span, texts: list[str]) -> list[Document]:
        """A run that is under way is not stopped for a character that the tokenizer lacks."""
        documents: list[Document] = []
        for number, (text, ids) in enumerate(zip(texts, self.tokenizer.try_encode(texts), strict=True), span.first):
            if isinstance(ids, Unencodable):
                logging.getLogger(__name__).warning(
                    f"{self.name_of(span.shard)}, document {number}: {ids}, so that part of it is lost; "
                    "`longcarry shard --skip-bad` leaves such documents out"
                )
                ids = self.tokenizer.encode_lossy(text)
            documents.append(ids)
        return documents

    def _sizes_and_crcs(self, span: Span) -> tuple[np.ndarray, np.ndarray]:
        return span.columns[SIZE], span.columns[CRC] ^ span.columns[END]

    def _long(self, path: str, offset: int, end: int) -> bytes:
        return read_range(path, offset, end)


def open_external(name: str, tars: list[File], source: Source, lanes: int, tokenizer_name: str | None) -> Corpus:
    choice, first = choose_members(tars, source.member, source.field)
    arrays = _first_arrays(tars, choice, source.field) if first and _holds_ids(first, source) else []
    if not (stated := source.tokenizer or tokenizer_name):
        what = "token ids, and no manifest says whose" if arrays else "text"
        raise UserError(f"the shards in {name} hold {what}; name the tokenizer with data.tokenizer, or --tokenizer")
    if source.windows and not arrays:
        raise UserError(f"`windows` is for token ids, and the shards in {name} hold text")
    tokenizer = load_tokenizer(stated, source.eos)
    if arrays:
        tokenizer = tokenizer.as_used_in(arrays)
    windows = _are_windows(arrays, tokenizer.eos_id) if source.windows is None else source.windows
    reading = Reading(choice, source.field, not arrays, windows, source.ids is not None)
    indexed = _indexes(tars, reading, tokenizer)
    if not (shards := {tar.path: one.shard for tar, one in zip(tars, indexed, strict=True) if one.shard}):
        raise UserError(f"the shards in {name} hold only empty documents")
    corpus = ExternalCorpus(name, lanes, shards, reading, tokenizer)
    corpus.unencodable = next((one.unencodable for one in indexed if one.unencodable), None)
    suspect = windows and corpus.manifest.tokens > TOKENS_WITHOUT_EOS and not any(one.has_eos for one in indexed)
    if suspect and source.windows is None:
        raise UserError(
            f"no window in {name} holds {tokenizer.eos_id}, the EOS of {tokenizer.name}, so these are probably "
            "another tokenizer's ids. If they are not, set the source's `eos`, or `windows`"
        )
    return corpus


def _holds_ids(first: Record, source: Source) -> bool:
    """Arrays are token ids. Text is prose, unless the source says that it is printed ids."""
    document = decode(first, source.field)
    if not isinstance(document, str):
        if source.ids is False:
            raise UserError(f"{first.where}: holds token ids, not text; leave out --no-ids, or the source's `ids`")
        return True
    if source.ids is None:
        refuse_ids_as_text(document, first.where)  # now, so that the user is not first asked for a tokenizer for text
    elif source.ids:
        decode_ids(first, source.field)  # which refuses prose
    return bool(source.ids)


def _first_arrays(tars: list[File], choice: Choice, field: str) -> list[np.ndarray]:
    arrays = []
    for record in first_records(tars, choice):
        with suppress(BadRecord):  # the indexing reports it, if it is a sample's document
            arrays.append(decode_ids(record, field))
    return arrays


def _are_windows(arrays: list[np.ndarray], eos: int) -> bool:
    """Documents have no EOS inside, and are of one length only when padded."""
    arrays = [ids for ids in arrays if len(ids)]
    one_length = len(arrays) > 1 and len({len(ids) for ids in arrays}) == 1
    padded = 2 * sum(int(ids[-1]) == eos for ids in arrays) > len(arrays)
    return (one_length and not padded) or any((without_outer_eos(ids, eos) == eos).any() for ids in arrays)


def _ids(record: Record, reading: Reading, eos: int) -> np.ndarray:
    ids = decode_ids(record, reading.field)
    return ids if reading.windows else without_outer_eos(ids, eos)


def _indexes(tars: list[File], reading: Reading, tokenizer: Tokenizer) -> list[Indexed]:
    """Each tar's is kept as soon as it is made, so an interruption loses little."""
    cache = cache_folder()
    whose = tokenizer.fingerprint, tokenizer.eos_id
    stems = {tar: cache / digest(INDEX_VERSION, tar, reading, *whose) for tar in tars}
    known = {tar: _cached(stem) for tar, stem in stems.items()}
    if new := [(tar, stems[tar]) for tar in tars if known[tar] is None]:
        size = sum(tar.size for tar, _ in new)
        logging.getLogger(__name__).warning(f"indexing {len(new):,} tars, {size / 2**20:,.0f} MiB, once, into {cache}")
        with (
            closing(Workers(partial(_index, reading, tokenizer), min(len(new), worker_count(size)))) as workers,
            tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar,
        ):
            for (tar, _), indexed in zip(new, workers.map(new), strict=True):
                known[tar] = indexed
                bar.update(tar.size)
    return [indexed for indexed in known.values() if indexed]


def _cached(stem: Path) -> Indexed | None:
    try:
        indexed = Indexed.model_validate_json(stem.with_suffix(".json").read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
    files = [indexed.shard.index, indexed.shard.file] if indexed.shard else []
    in_cache = [file for file in files if Path(file).name.startswith(stem.name)]
    return indexed if all(Path(file).parent == stem.parent and Path(file).exists() for file in in_cache) else None


def _index(reading: Reading, tokenizer: Tokenizer, task: tuple[File, Path]) -> Indexed:
    """A compressed tar allows no ranged read, so its documents' members are copied out, end to end."""
    (tar, stem), columns, tokens, copied = task, array("q"), 0, 0
    counter, copy_path = _Counter(reading, tokenizer), stem.with_suffix(".members")
    with atomic_file(copy_path) if tar.compression else nullcontext() as copy:
        for *_, offset, record in documents_in(tar, reading.choice, reading.field):
            if not tokens and reading.is_text and not reading.is_stated:
                refuse_ids_as_text(decode_text(record, reading.field), record.where)
            if count := counter.count(record):
                tokens += count
                # With the count mixed in, the CRC also tells of damage to that.
                columns.extend((copied if copy else offset, tokens, zlib.crc32(record.data) ^ tokens, len(record.data)))
                copied += copy.write(record.data) if copy else 0
    index, index_path, shard = index_of(columns, ExternalCorpus.index_rows), stem.with_suffix(".index.npy"), None
    if tokens:
        with atomic_file(index_path) as file:
            np.save(file, index)
        path, size = (str(copy_path), copied) if tar.compression else (tar.path, tar.size)
        counts = {"bytes": size, "documents": index.shape[1], "tokens": tokens}
        shard = Shard(file=path, index=str(index_path), index_crc32=zlib.crc32(index.data), **counts)
    indexed = Indexed(shard=shard, has_eos=counter.has_eos, unencodable=counter.unencodable)
    write_atomically(stem.with_suffix(".json"), indexed.model_dump_json().encode())
    return indexed


class _Counter:
    """Checks one shard's records, and counts the tokens that a lane will get from each: 0 from a blank one."""

    def __init__(self, reading: Reading, tokenizer: Tokenizer) -> None:
        self.reading, self.tokenizer, self.has_eos = reading, tokenizer, False
        self._seen, self._tokens_a_byte = 0, 0.0
        self.unencodable: str | None = None

    def count(self, record: Record) -> int:
        if self.reading.is_text:
            if not (text := decode_text(record, self.reading.field)).strip():
                return 0
            if not self.unencodable and (fault := self.tokenizer.codec.find_fault(text)):
                self.unencodable = f"{record.where}: {fault}"
            return self._estimate(text) + 1
        eos = self.tokenizer.eos_id
        if not len(ids := _ids(record, self.reading, eos)):
            return 0
        require_known_ids(ids, self.tokenizer, record.where)
        self.has_eos |= bool((ids == eos).any())
        if self.has_eos and not self.reading.windows:
            raise BadRecord(f"{record.where}: has an EOS inside, so it is no one document; set the source's `windows`")
        return len(ids) + (not self.reading.windows)

    def _estimate(self, text: str) -> int:
        """Tokenising it all would take as long as sharding it. A sample stands for the text up to the next."""
        begin, self._seen = self._seen, self._seen + len(text)
        if self._seen <= COUNTED_IN_FULL:
            samples = [text]
        else:
            places = (min(at, max(0, len(text) - SAMPLE)) for at in range(-begin % STRIDE, len(text), STRIDE))
            samples = [text[at : at + SAMPLE] for at in places]
        if samples:
            tokens = sum(len(self.tokenizer.without_bos().encode_lossy(sample)) for sample in samples)
            self._tokens_a_byte = tokens / len("".join(samples).encode())
        return round(len(text.encode()) * self._tokens_a_byte)
