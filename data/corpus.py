"""A folder of shards, read one span at a time."""

import zlib
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.data.manifest import CRC, END, OFFSET, TOKEN, Manifest, Shard

MAX_SPAN_TOKENS = 32_768
MIN_SPANS_A_LANE = 8


class Corpus:
    """Span s of a shard holds the documents that end within its s-th `span_tokens` tokens.

    So spans need no table, and all are the same size on average. One that lies inside a long document is empty.
    """

    def __init__(self, folder: Path, lanes: int) -> None:
        self.folder, self.manifest = folder, Manifest.read(folder)
        # Smaller spans let a small corpus feed every lane, but below one document they would only be empty.
        fair = min(MAX_SPAN_TOKENS, self.manifest.tokens // (MIN_SPANS_A_LANE * lanes))
        self.span_tokens = max(fair, self.manifest.tokens // self.manifest.documents)
        counts = (-(-shard.tokens // self.span_tokens) for shard in self.manifest.shards)
        self._first_span = list(accumulate(counts, initial=0))
        self.spans = self._first_span[-1]

    def check_sizes(self) -> None:
        """Find a missing or truncated file now, and not on the day that a lane reaches it."""
        for shard in self.manifest.shards:
            self._index(shard)
            path = self.folder / shard.file
            if (size := path.stat().st_size) != shard.bytes:
                raise UserError(f"{path} is damaged: it has {size} bytes, and the manifest says {shard.bytes}")

    def tokenizer_files(self) -> dict[str, bytes]:
        """tokenizer.json and any tokenizer_config.json. `bytes` has neither."""
        files: dict[str, bytes] = {}
        for file, checksum in self.manifest.tokenizer_crc32.items():
            files[file] = (self.folder / file).read_bytes()
            if zlib.crc32(files[file]) != checksum:
                raise UserError(f"{self.folder / file} is damaged: it is not the file that the shards were made with")
        return files

    def read(self, span: int) -> list[np.ndarray]:
        """The span's documents, without their EOS, from one ranged read."""
        number = bisect_right(self._first_span, span) - 1
        shard, low = self.manifest.shards[number], (span - self._first_span[number]) * self.span_tokens
        index = self._index(shard)
        first, stop = np.searchsorted(index[END], [low, low + self.span_tokens], side="right")
        # Whatever damage does to the search, some span takes each document, and its checksum then tells.
        first, stop = first if low else 0, stop if span + 1 < self._first_span[number + 1] else shard.documents
        if first >= stop:
            return []
        offsets, checksums = index[OFFSET, first:stop].tolist(), index[CRC, first:stop].tolist()
        lengths = np.diff(index[END, first:stop], prepend=index[END, first - 1] if first else 0) - 1
        sizes = (lengths * TOKEN.itemsize).tolist()
        with (self.folder / shard.file).open("rb") as file:
            file.seek(min(max(0, offsets[0]), shard.bytes))
            data = memoryview(file.read(min(shard.bytes, max(0, offsets[-1] + sizes[-1] - offsets[0]))))
        documents = [data[offset - offsets[0] :][:size] for offset, size in zip(offsets, sizes, strict=True)]
        for column, (document, checksum) in enumerate(zip(documents, checksums, strict=True), first):
            if zlib.crc32(document) != checksum:
                raise UserError(f"{self.folder / shard.file} or its index is damaged: document {column} fails its CRC")
        return [np.frombuffer(document, TOKEN) for document in documents]

    def _index(self, shard: Shard) -> np.ndarray:
        try:
            return np.load(self.folder / shard.index, mmap_mode="r").reshape(3, shard.documents)
        except (ValueError, EOFError):
            raise UserError(f"{self.folder / shard.index} is damaged") from None
