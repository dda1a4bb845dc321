"""A folder of shards, local or remote, read one span at a time."""

import mmap
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from longcarry.configs.data import is_url
from longcarry.configs.errors import UserError
from longcarry.configs.files import write_atomically
from longcarry.data.arithmetic import ceil_div
from longcarry.data.files.remote import CONNECTIONS
from longcarry.data.files.storage import BLOCK, File, cache_folder, digest, read_range, read_whole
from longcarry.data.shards.long_documents import Document, LongDocument, read_once
from longcarry.data.shards.manifest import CRC, END, INDEX_ROWS, OFFSET, TOKEN, Manifest, Shard
from longcarry.data.tokenizer import Tokenizer, from_record

MAX_SPAN_TOKENS = 32_768
MIN_SPANS_PER_LANE = 8
MAX_GAP = 2**16  # bytes of other members that are read through, to save a request
INDEX_HEADER = 128  # bytes
LENGTH_SAMPLES = 1024  # evenly spaced tokens, at which the lengths of documents are sampled
TOKENISED_ONCE = 2**16  # a shared text of more tokens than this is tokenised once, and not by every lane


class Span(NamedTuple):
    """A block of consecutive documents in one shard. It is the unit of shuffling, and usually takes one read."""

    shard: Shard
    first: int  # the number of its first document in the shard
    columns: np.ndarray  # its documents' columns of the shard's index
    tokens: np.ndarray  # the length of each document, counting its EOS
    part: range | None = None  # if the span is only a part of one document, the tokens of that part


class Corpus:
    """Span s of a shard holds the documents that end within its s-th `span_tokens` tokens.

    Spans therefore need no table, and all have the same size on average. One that lies inside a long document is empty.
    """

    index_rows = INDEX_ROWS
    is_packed = False  # whether it holds packed sequences, with their own EOS ids, in place of documents
    holds_text = False  # if so it is tokenised as it is read, and its counts of tokens are estimates

    def __init__(self, folder: Path | str, lanes: int, manifest: Manifest | None = None) -> None:
        self.folder = folder
        self.manifest = manifest or Manifest.read(folder)
        self.is_remote = is_url(self.path_of(self.manifest.shards[0]))
        self._cache = cache_folder()
        # Smaller spans let a small corpus feed every lane, but spans below the mean document would mostly be empty.
        small_enough = min(MAX_SPAN_TOKENS, self.manifest.tokens // (MIN_SPANS_PER_LANE * lanes))
        self.span_tokens = max(small_enough, self.manifest.tokens // self.manifest.documents)
        span_counts = (ceil_div(shard.tokens, self.span_tokens) for shard in self.manifest.shards)
        self._first_span = list(accumulate(span_counts, initial=0))
        self.spans = self._first_span[-1]
        self._first_token = list(accumulate((shard.tokens for shard in self.manifest.shards), initial=0))
        self.tokens = self._first_token[-1]

    def path_of(self, shard: Shard) -> str:
        return f"{self.folder}/{shard.file}"

    def name_of(self, shard: Shard) -> str:
        return shard.file

    def index_path_of(self, shard: Shard) -> str:
        if self.is_remote:
            return f"{self._cache}/{digest(self.folder, shard.model_dump())}.index.npy"
        return f"{self.folder}/{shard.index}"

    def prepare(self) -> None:
        """Fetch remote indexes, and find a missing or truncated file now, not days later when a lane reaches it."""
        if self.is_remote:
            with ThreadPoolExecutor(CONNECTIONS) as threads:
                list(threads.map(self.prepare_shard, self.manifest.shards))
        else:
            for shard in self.manifest.shards:
                self.prepare_shard(shard)
        _ = self.lengths  # cached now, so that one rank samples them for all

    def prepare_shard(self, shard: Shard) -> None:
        if self.is_remote:
            self._cache_index(shard)
        self.index(shard)  # this raises if the index is missing or truncated
        path = self.path_of(shard)
        if not self.is_remote and not Path(path).exists():
            raise UserError(f"{path} is missing")
        size = File.at(path).size
        if size != shard.bytes:
            raise UserError(f"{path} is damaged: it has {size} bytes, and the manifest says {shard.bytes}")

    def _cache_index(self, shard: Shard) -> None:
        copy = Path(self.index_path_of(shard))
        if copy.exists():
            return
        url = f"{self.folder}/{shard.index}"
        content = read_whole(url)
        if zlib.crc32(content[INDEX_HEADER:]) != shard.index_crc32:
            raise UserError(f"{url} is damaged: it fails its CRC")
        write_atomically(copy, content)

    def tokenizer_files(self) -> dict[str, bytes]:
        return self.manifest.tokenizer_files(self.folder)

    def load_tokenizer(self) -> Tokenizer:
        return from_record(self.manifest.tokenizer, self.tokenizer_files())

    def read(self, span: int) -> list[np.ndarray]:
        """Return the span's documents, without their EOS."""
        return [document[:] for document in self.documents(span)]

    def documents(self, span: int | Span) -> list[Document]:
        """Like `read`, except that a long document stays in its shard until its tokens are asked for."""
        return [
            stored if isinstance(stored, LongDocument) else np.frombuffer(stored, TOKEN)
            for stored in self.read_checked(self.locate(span))
        ]

    def shared_document(self, span: Span) -> Document:
        """Return the document of which the span is a part. Other lanes read its other parts."""
        longest_unshared = TOKENISED_ONCE if self.holds_text else BLOCK // TOKEN.itemsize + 1
        if span.tokens[0] <= longest_unshared:
            return self.documents(span)[0]
        tokenizer = self.manifest.tokenizer
        decoding = (tokenizer.fingerprint, tokenizer.eos_id, tokenizer.bos_id, self.manifest.reading)
        name = digest(self.path_of(span.shard), span.shard.model_dump(), span.first, decoding)
        return read_once(self._cache / name, lambda: self.documents(span)[0])

    def locate(self, span: int | Span) -> Span:
        """Look a span up by its number. One that is located already is returned as it is."""
        if isinstance(span, Span):
            return span
        number = bisect_right(self._first_span, span) - 1
        low = (span - self._first_span[number]) * self.span_tokens
        return self._ending_within(self.manifest.shards[number], low, low + self.span_tokens)

    def ending_within(self, low: int, high: int) -> Iterator[Span]:
        """Yield the documents whose last token is in range(low, high), as one span for each shard.

        Here and in `document_at`, positions count through all the shards, and wrap around after the last.
        """
        while low < high:
            number, token = self._shard_at(low)
            shard = self.manifest.shards[number]
            yield self._ending_within(shard, token, token + high - low)
            low += shard.tokens - token

    def document_at(self, position: int) -> tuple[int, Span]:
        """Find the document that holds a token. Return the position at which it begins, and a span of it alone."""
        number, token = self._shard_at(position)
        shard = self.manifest.shards[number]
        index = self.index(shard)
        first = min(int(index[END].searchsorted(token, side="right")), shard.documents - 1)
        span = _span(shard, index, first, first + 1)
        end = int(index[END, first])
        begin = end - int(span.tokens[0])
        if not 0 <= begin <= token < end <= shard.tokens:
            raise UserError(f"{self.index_path_of(shard)} is damaged: its counts are not those of {shard.file}")
        return position - token + begin, span

    @cached_property
    def lengths(self) -> list[int]:
        """A sample of the documents' lengths, in which a document's chance is in proportion to its length."""
        positions = (2 * np.arange(LENGTH_SAMPLES) + 1) * self.tokens // (2 * LENGTH_SAMPLES)
        numbers = np.searchsorted(self._first_token, positions, side="right") - 1
        lengths = []
        for number in np.unique(numbers).tolist():
            ends = self.index(self.manifest.shards[number])[END]
            found = ends[:-1].searchsorted(positions[numbers == number] - self._first_token[number], side="right")
            begins = np.where(found > 0, ends[found - 1], 0)
            lengths += np.maximum(1, ends[found] - begins).tolist()
        return lengths

    def _shard_at(self, position: int) -> tuple[int, int]:
        """Return the number of the shard that holds a token, and the token's position in that shard."""
        position %= self.tokens
        number = bisect_right(self._first_token, position) - 1
        return number, position - self._first_token[number]

    def _ending_within(self, shard: Shard, low: int, high: int) -> Span:
        index = self.index(shard)
        first, stop = index[END].searchsorted([low, high], side="right").tolist()
        # A damaged index can mislead the search. With fixed ends, every document still falls in some span, where its
        # checksum reveals the damage.
        if low == 0:
            first = 0
        if high >= shard.tokens:
            stop = shard.documents
        return _span(shard, index, first, stop)

    def read_checked(self, span: Span) -> list:
        """Return each document's stored bytes, after checking them against their CRC."""
        path = self.path_of(span.shard)
        sizes, checksums = self._sizes_and_crcs(span)
        offsets = span.columns[OFFSET]
        ends = offsets + sizes
        if len(ends) and not _are_in_order(offsets, ends, span.shard.bytes):
            raise UserError(f"{self.index_path_of(span.shard)} is damaged: it points outside {path}")
        stored = self._fetch(path, offsets.tolist(), ends.tolist())
        for number, (data, checksum) in enumerate(zip(stored, checksums.tolist(), strict=True), span.first):
            actual = data.crc32 if isinstance(data, LongDocument) else zlib.crc32(data)
            if actual != checksum:
                raise UserError(
                    f"{path} or its index, {self.index_path_of(span.shard)}, is damaged: "
                    f"document {number} fails its CRC"
                )
        return stored

    def _sizes_and_crcs(self, span: Span) -> tuple[np.ndarray, np.ndarray]:
        return (span.tokens - 1) * TOKEN.itemsize, span.columns[CRC]

    def _read_long(self, path: str, offset: int, end: int) -> LongDocument | bytes:
        return LongDocument.read_through(path, offset, end - offset)

    def _fetch(self, path: str, offsets: list[int], ends: list[int]) -> list:
        """Read the byte ranges in one request, or in several if they are long or lie far apart."""
        stored: list = []
        while len(stored) < len(offsets):
            first = len(stored)
            base = offsets[first]
            limit = bisect_right(ends, base + BLOCK, first)  # the documents before this one end within a block
            if limit == first:
                stored.append(self._read_long(path, base, ends[first]))
                continue
            stop = first + 1
            while stop < limit and offsets[stop] - ends[stop - 1] <= MAX_GAP:
                stop += 1
            data = read_range(path, base, ends[stop - 1])
            stored += [data[offsets[n] - base : ends[n] - base] for n in range(first, stop)]
        return stored

    def index(self, shard: Shard) -> np.ndarray:
        """Map the shard's index. It is mapped anew for each use, so that memory does not grow with the corpus."""
        path = self.index_path_of(shard)
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return np.frombuffer(content, "<i8", offset=INDEX_HEADER).reshape(self.index_rows, shard.documents)
        except ValueError:
            raise UserError(f"{path} is damaged") from None
        except FileNotFoundError:
            message = f"{path}, the index of {self.path_of(shard)}, is missing"
            if path.startswith(str(self._cache)):
                message += "; LONGCARRY_CACHE must be a folder that every node shares"
            raise UserError(message) from None


def _span(shard: Shard, index: np.ndarray, first: int, stop: int) -> Span:
    columns = index[:, first:stop].copy()
    previous_end = index[END, first - 1 : first] if first else [0]
    bounds = np.concatenate([previous_end, columns[END]])
    return Span(shard, first, columns, bounds[1:] - bounds[:-1])


def _are_in_order(offsets: np.ndarray, ends: np.ndarray, file_size: int) -> bool:
    """Whether the byte ranges lie within the file, one after another."""
    is_inside = offsets.min() >= 0 and ends.max() <= file_size
    return bool(is_inside and (offsets <= ends).all() and (ends[:-1] <= offsets[1:]).all())
