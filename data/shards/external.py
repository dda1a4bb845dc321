"""Other tools' WebDataset shards as a corpus. They are indexed once, into the cache, and then read where they are."""

import logging
import zlib
from contextlib import suppress
from typing import override

import numpy as np

from longcarry.configs.data import Source, is_url
from longcarry.configs.errors import UserError
from longcarry.data.files.storage import File, read_range
from longcarry.data.formats.ids_as_text import refuse_ids_as_text
from longcarry.data.formats.records import BadRecord, Record, decode, decode_ids, decode_text, without_outer_eos
from longcarry.data.formats.tars import MemberChoice, choose_members, first_records
from longcarry.data.shards.corpus import Corpus, Span
from longcarry.data.shards.external_index import Decoding, index_tars
from longcarry.data.shards.long_documents import Document
from longcarry.data.shards.manifest import CRC, END, EXTERNAL_INDEX_ROWS, SIZE, Manifest, Shard
from longcarry.data.tokenizer import Tokenizer, Unencodable, load_tokenizer

TOKENS_WITHOUT_EOS = 1_000_000  # so many packed tokens with no EOS among them suggest the wrong tokenizer


class ExternalCorpus(Corpus):
    """Its index locates whole members, which are decoded as they are read. A shard's `file` and `index` are paths."""

    index_rows = EXTERNAL_INDEX_ROWS
    unencodable: str | None = None  # a message on the first text that the tokenizer cannot spell

    def __init__(
        self, name: str, lanes: int, shards: dict[str, Shard], decoding: Decoding, tokenizer: Tokenizer
    ) -> None:
        """`shards` are by the path of their tar."""
        # The same members can be decoded in several ways, so a checkpoint must record which.
        reading = zlib.crc32(repr((decoding.field, decoding.is_packed)).encode())
        manifest = Manifest(tokenizer=tokenizer.record, shards=list(shards.values()), reading=reading)
        super().__init__(name, lanes, manifest)
        self.decoding = decoding
        self.tokenizer = tokenizer
        self.is_packed = decoding.is_packed
        self.holds_text = decoding.is_text
        self.is_remote = any(is_url(shard.file) for shard in shards.values())
        self._tar_by_index = {shard.index: tar for tar, shard in shards.items()}

    @override
    def path_of(self, shard: Shard) -> str:
        return shard.file

    @override
    def name_of(self, shard: Shard) -> str:
        return self._tar_by_index[shard.index]

    @override
    def index_path_of(self, shard: Shard) -> str:
        return shard.index

    @override
    def tokenizer_files(self) -> dict[str, bytes]:
        return self.tokenizer.files

    @override
    def documents(self, span: int | Span) -> list[Document]:
        located = self.locate(span)
        kind = self.decoding.choice.kind
        records = [Record(located.shard.file, kind, data) for data in self.read_checked(located)]
        if self.holds_text:
            texts = [decode_text(record, self.decoding.field) for record in records]
            return self._tokenise(located, texts)
        return [self.decoding.ids_of(record, self.tokenizer.eos_id) for record in records]

    def _tokenise(self, span: Span, texts: list[str]) -> list[Document]:
        """A character that the tokenizer lacks gives only a warning, so that it cannot stop a run that is under way."""
        documents: list[Document] = []
        encoded = zip(texts, self.tokenizer.try_encode(texts), strict=True)
        for number, (text, ids) in enumerate(encoded, span.first):
            if isinstance(ids, Unencodable):
                logging.getLogger(__name__).warning(
                    f"{self.name_of(span.shard)}, document {number}: {ids}, so that part of it is lost; "
                    "`longcarry shard --skip-bad` leaves such documents out"
                )
                ids = self.tokenizer.encode_lossy(text)
            documents.append(ids)
        return documents

    @override
    def _sizes_and_crcs(self, span: Span) -> tuple[np.ndarray, np.ndarray]:
        return span.columns[SIZE], span.columns[CRC] ^ span.columns[END]

    @override
    def _read_long(self, path: str, offset: int, end: int) -> bytes:
        """A member can only be decoded whole."""
        return read_range(path, offset, end)


def open_external(name: str, tars: list[File], source: Source, lanes: int, tokenizer_name: str | None) -> Corpus:
    """Work out from the first samples what the tars hold, and index those that are not yet in the cache."""
    choice, first = choose_members(tars, source.member, source.field)
    holds_ids = first is not None and _holds_ids(first, source)
    arrays = _first_arrays(tars, choice, source.field) if holds_ids else []

    tokenizer_name = source.tokenizer or tokenizer_name
    if not tokenizer_name:
        what = "token ids, and no manifest says whose" if arrays else "text"
        raise UserError(f"the shards in {name} hold {what}; name the tokenizer with data.tokenizer, or --tokenizer")
    if source.windows and not arrays:
        raise UserError(f"`windows` is for token ids, and the shards in {name} hold text")
    tokenizer = load_tokenizer(tokenizer_name, source.eos)
    if arrays:
        tokenizer = tokenizer.as_used_in(arrays)

    is_packed = _look_packed(arrays, tokenizer.eos_id) if source.windows is None else source.windows
    decoding = Decoding(choice, source.field, is_text=not arrays, is_packed=is_packed, is_stated=source.ids is not None)
    indexes = index_tars(tars, decoding, tokenizer)
    shards = {tar.path: index.shard for tar, index in zip(tars, indexes, strict=True) if index.shard}
    if not shards:
        raise UserError(f"the shards in {name} hold only empty documents")
    corpus = ExternalCorpus(name, lanes, shards, decoding, tokenizer)
    corpus.unencodable = next((index.unencodable for index in indexes if index.unencodable), None)

    is_guessed_packed = is_packed and source.windows is None
    has_eos = any(index.has_eos for index in indexes)
    if is_guessed_packed and not has_eos and corpus.manifest.tokens > TOKENS_WITHOUT_EOS:
        raise UserError(
            f"no window in {name} holds {tokenizer.eos_id}, the EOS of {tokenizer.name}, so these are probably "
            "another tokenizer's ids. If they are not, set the source's `eos`, or `windows`"
        )
    return corpus


def _holds_ids(first: Record, source: Source) -> bool:
    """An array is token ids. Text is ordinary text, unless the source says that it is printed ids."""
    document = decode(first, source.field)
    if not isinstance(document, str):
        if source.ids is False:
            raise UserError(f"{first.where}: holds token ids, not text; leave out --no-ids, or the source's `ids`")
        return True
    if source.ids is None:
        refuse_ids_as_text(document, first.where)  # now, so that the user is not first asked for a tokenizer for text
    elif source.ids:
        decode_ids(first, source.field)  # this refuses ordinary text
    return bool(source.ids)


def _first_arrays(tars: list[File], choice: MemberChoice, field: str) -> list[np.ndarray]:
    arrays = []
    for record in first_records(tars, choice):
        with suppress(BadRecord):  # the indexing reports it, if it is a sample's document
            arrays.append(decode_ids(record, field))
    return arrays


def _look_packed(arrays: list[np.ndarray], eos: int) -> bool:
    """Tell packed sequences from documents, which have no EOS inside and are all of one length only when padded."""
    arrays = [ids for ids in arrays if len(ids)]
    if any(eos in without_outer_eos(ids, eos) for ids in arrays):
        return True
    are_of_one_length = len(arrays) > 1 and len({len(ids) for ids in arrays}) == 1
    ending_with_eos = [ids for ids in arrays if int(ids[-1]) == eos]
    are_padded = 2 * len(ending_with_eos) > len(arrays)
    return are_of_one_length and not are_padded
