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
from longcarry.data.files.remote import CONNECTIONS
from longcarry.data.files.storage import BLOCK, File, cache_folder, digest, read_range, read_whole
from longcarry.data.shards.long_documents import Document, LongDocument, read_once
from longcarry.data.shards.manifest import CRC, END, OFFSET, TOKEN, Manifest, Shard
from longcarry.data.tokenizer import Tokenizer, from_record

MAX_SPAN_TOKENS = 32_768
MIN_SPANS_A_LANE = 8
MAX_GAP = 2**16  # bytes of other members that are read through, to save a request
INDEX_HEADER = 128  # bytes
PROBES = 1024  # tokens, evenly spaced, whose documents' lengths stand for the corpus's
TOKENISED_ONCE = 2**16  # tokens of a text, past which the lanes that share it do not each tokenise it


class Span(NamedTuple):
    shard: Shard
    first: int  # the shard's documents before it
    columns: np.ndarray  # of the index
    tokens: np.ndarray  # by document, with its EOS
    part: range | None = None  # if it is a part of one document: which of its `tokens`


class Corpus:
    """Span s of a shard holds the documents that end within its s-th `span_tokens` tokens.

    So spans need no table, and all are the same size on average. One that lies inside a long document is empty.
    """

    index_rows = 3
    is_packed = False  # whether `read` gives windows, which hold their own EOS ids, in place of documents
    holds_text = False  # whether it holds text, so that its counts of tokens are estimates

    def __init__(self, folder: Path | str, lanes: int, manifest: Manifest | None = None) -> None:
        self.folder, self.manifest = folder, manifest or Manifest.read(folder)
        self.is_remote, self._cache = is_url(self.path_of(self.manifest.shards[0])), cache_folder()
        # Smaller spans let a small corpus feed every lane, but below one document they would only be empty.
        fair = min(MAX_SPAN_TOKENS, self.manifest.tokens // (MIN_SPANS_A_LANE * lanes))
        self.span_tokens = max(fair, self.manifest.tokens // self.manifest.documents)
        counts = (-(-shard.tokens // self.span_tokens) for shard in self.manifest.shards)
        self._first_span = list(accumulate(counts, initial=0))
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
        """Fetch remote indexes, and find a missing or cut file now, not on the day that a lane reaches it."""
        with ThreadPoolExecutor(CONNECTIONS) as threads:
            list((threads.map if self.is_remote else map)(self.prepare_shard, self.manifest.shards))
        _ = self.lengths  # now, so that one rank finds them for all

    def prepare_shard(self, shard: Shard) -> None:
        if self.is_remote and not (copy := Path(self.index_path_of(shard))).exists():
            content = read_whole(url := f"{self.folder}/{shard.index}")
            if zlib.crc32(content[INDEX_HEADER:]) != shard.index_crc32:
                raise UserError(f"{url} is damaged: it fails its CRC")
            write_atomically(copy, content)
        self.index(shard)
        if not self.is_remote and not Path(self.path_of(shard)).exists():
            raise UserError(f"{self.path_of(shard)} is missing")
        if (size := File.at(self.path_of(shard)).size) != shard.bytes:
            raise UserError(
                f"{self.path_of(shard)} is damaged: it has {size} bytes, and the manifest says {shard.bytes}"
            )

    def tokenizer_files(self) -> dict[str, bytes]:
        return self.manifest.tokenizer_files(self.folder)

    def load_tokenizer(self) -> Tokenizer:
        return from_record(self.manifest.tokenizer, self.tokenizer_files())

    def read(self, span: int) -> list[np.ndarray]:
        """The span's documents, without their EOS."""
        return [document[:] for document in self.documents(span)]

    def documents(self, span: int | Span) -> list[Document]:
        """As `read`, but a long one stays in its shard."""
        return [
            stored if isinstance(stored, LongDocument) else np.frombuffer(stored, TOKEN)
            for stored in self.checked(self.locate(span))
        ]

    def shared_document(self, span: Span) -> Document:
        """The document of which the span is a part. Other lanes read its other parts."""
        if span.tokens[0] <= (TOKENISED_ONCE if self.holds_text else BLOCK // TOKEN.itemsize + 1):
            return self.documents(span)[0]
        tokenizer = self.manifest.tokenizer
        reading = tokenizer.fingerprint, tokenizer.eos_id, tokenizer.bos_id, self.manifest.reading
        name = digest(self.path_of(span.shard), span.shard.model_dump(), span.first, reading)
        return read_once(self._cache / name, lambda: self.documents(span)[0])

    def locate(self, span: int | Span) -> Span:
        """A span that is given by its number; any other is located already."""
        if isinstance(span, Span):
            return span
        number = bisect_right(self._first_span, span) - 1
        low = (span - self._first_span[number]) * self.span_tokens
        return self._ending_within(self.manifest.shards[number], low, low + self.span_tokens)

    def ending_within(self, low: int, high: int) -> Iterator[Span]:
        """The documents whose last token is in range(low, high), a shard at a time.

        Here and in `document_at`, tokens are counted through all the shards, and on into the first again.
        """
        while low < high:
            number, token = self._shard_at(low)
            shard = self.manifest.shards[number]
            yield self._ending_within(shard, token, token + high - low)
            low += shard.tokens - token

    def document_at(self, position: int) -> tuple[int, Span]:
        """The document that holds a token: where it begins, and a span of it alone."""
        number, token = self._shard_at(position)
        shard = self.manifest.shards[number]
        index = self.index(shard)
        first = min(int(index[END].searchsorted(token, side="right")), shard.documents - 1)
        span = _span(shard, index, first, first + 1)
        end = int(index[END, first])
        if not 0 <= end - span.tokens[0] <= token < end <= shard.tokens:
            raise UserError(f"{self.index_path_of(shard)} is damaged: its counts are not those of {shard.file}")
        return position - token + end - int(span.tokens[0]), span

    @cached_property
    def lengths(self) -> list[int]:
        """A sample of the documents' lengths, in which each is as likely as it is long."""
        positions = (2 * np.arange(PROBES) + 1) * self.tokens // (2 * PROBES)
        numbers = np.searchsorted(self._first_token, positions, side="right") - 1
        lengths = []
        for number in np.unique(numbers).tolist():
            ends = self.index(self.manifest.shards[number])[END]
            found = ends[:-1].searchsorted(positions[numbers == number] - self._first_token[number], side="right")
            lengths += np.maximum(1, ends[found] - ends[found - 1] * (found > 0)).tolist()
        return lengths

    def _shard_at(self, position: int) -> tuple[int, int]:
        """The number of the shard that holds a token, and the token's place in it."""
        position %= self.tokens
        number = bisect_right(self._first_token, position) - 1
        return number, position - self._first_token[number]

    def _ending_within(self, shard: Shard, low: int, high: int) -> Span:
        index = self.index(shard)
        first, stop = index[END].searchsorted([low, high], side="right").tolist()
        # Whatever damage does to the search, some span takes each document, and its checksum then tells.
        return _span(shard, index, first if low else 0, stop if high < shard.tokens else shard.documents)

    def checked(self, span: Span) -> list:
        """Each document's stored bytes, which have passed their CRC."""
        path, offsets, (sizes, checksums) = self.path_of(span.shard), span.columns[OFFSET], self._sizes_and_crcs(span)
        ends = offsets + sizes
        if len(ends) and (
            min(offsets.min(), sizes.min()) < 0 or ends.max() > span.shard.bytes or (offsets[1:] < ends[:-1]).any()
        ):
            raise UserError(f"{self.index_path_of(span.shard)} is damaged: it points outside {path}")
        stored = self._fetch(path, offsets.tolist(), ends.tolist())
        for number, (data, checksum) in enumerate(zip(stored, checksums.tolist(), strict=True), span.first):
            if (data.crc32 if isinstance(data, LongDocument) else zlib.crc32(data)) != checksum:
                raise UserError(
                    f"{path} or its index, {self.index_path_of(span.shard)}, is damaged: "
                    f"document {number} fails its CRC"
                )
        return stored

    def _sizes_and_crcs(self, span: Span) -> tuple[np.ndarray, np.ndarray]:
        return (span.tokens - 1) * TOKEN.itemsize, span.columns[CRC]

    def _long(self, path: str, offset: int, end: int) -> LongDocument | bytes:
        return LongDocument.read_through(path, offset, end - offset)

    def _fetch(self, path: str, offsets: list[int], ends: list[int]) -> list:
        """One ranged read, unless the documents are long or lie far apart."""
        stored: list = []
        while (first := len(stored)) < len(offsets):
            base = offsets[first]
            if (limit := bisect_right(ends, base + BLOCK, first)) == first:
                stored.append(self._long(path, base, ends[first]))
                continue
            stop = next((n for n in range(first + 1, limit) if offsets[n] - ends[n - 1] > MAX_GAP), limit)
            data = read_range(path, base, ends[stop - 1])
            stored += [data[offsets[n] - base : ends[n] - base] for n in range(first, stop)]
        return stored

    def index(self, shard: Shard) -> np.ndarray:
        """Mapped anew for each use, so that memory does not grow with the corpus."""
        path = self.index_path_of(shard)
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return np.frombuffer(content, "<i8", offset=INDEX_HEADER).reshape(self.index_rows, shard.documents)
        except ValueError:
            raise UserError(f"{path} is damaged") from None
        except FileNotFoundError:
            shared = "; LONGCARRY_CACHE must be a folder that every node shares" * path.startswith(str(self._cache))
            raise UserError(f"{path}, the index of {self.path_of(shard)}, is missing{shared}") from None


def _span(shard: Shard, index: np.ndarray, first: int, stop: int) -> Span:
    columns = index[:, first:stop].copy()
    before = np.concatenate([index[END, first - 1 : first] if first else [0], columns[END]])[:-1]
    return Span(shard, first, columns, columns[END] - before)
