"""Write documents as WebDataset shards, with their indexes and manifest.

One process writes for all that tokenise, so it goes without webdataset's writer, which is slow and imports torch.
"""

import io
import logging
import tarfile
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.configs.files import write_atomically
from longcarry.configs.output import filling
from longcarry.data.files.storage import BLOCK
from longcarry.data.shards.manifest import MANIFEST, TOKEN, Manifest, Shard
from longcarry.data.tokenizer import Tokenizer, Unencodable

SHARD_TOKENS = 100_000_000
BATCH_CHARACTERS = 4_000_000  # enough to keep the tokenizer's threads busy
BLANK_HEADER = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)
NO_DOCUMENT = "the input holds no document with any text"


def tokenise(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Leaves out texts that are empty or blank. One that the tokenizer cannot spell is left out, and logged."""
    for batch in _batches(text for text in texts if text.strip()):
        for text, ids in zip(batch, tokenizer.try_encode(batch), strict=True):
            if isinstance(ids, Unencodable):
                logging.getLogger(__name__).warning(f"skipped the document that begins {text[:40]!r}: it {ids}")
            else:
                yield ids


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    yield batch


class ShardWriter:
    """Fills one shard after another. `shards` lists those that are complete."""

    def __init__(self, folder: Path, prefix: str, shard_tokens: int) -> None:
        self._folder, self._prefix, self._shard_tokens = folder, prefix, shard_tokens
        self.shards: list[Shard] = []
        self._file: IO[bytes] | None = None

    def add(self, ids: np.ndarray) -> None:
        """A document's token ids, without an EOS."""
        if self._file is None:
            self._stem = f"{self._prefix}-{len(self.shards):06d}"
            self._file = (self._folder / f"{self._stem}.tar").open("wb", buffering=2**18)
            self._columns, self._bytes, self._tokens = array("q"), 0, 0
        name, header = f"{self._stem}/{len(self._columns) // 3:09d}.npy", _npy_header(len(ids))
        size, checksum = len(header) + len(ids) * TOKEN.itemsize, 0
        offset = self._bytes + self._file.write(_tar_header(name.encode(), size) + header)
        for begin in range(0, len(ids), BLOCK):
            block = np.ascontiguousarray(ids[begin : begin + BLOCK], TOKEN).data
            self._file.write(block)
            checksum = zlib.crc32(block, checksum)
        self._bytes += tarfile.BLOCKSIZE + size + self._file.write(bytes(-size % tarfile.BLOCKSIZE))
        self._tokens += len(ids) + 1
        self._columns.extend((offset, self._tokens, checksum))
        if self._tokens >= self._shard_tokens:
            self.close()

    def close(self) -> None:
        if self._file is None:
            return
        with self._file as file:
            self._file = None
            self._bytes += file.write(bytes(2 * tarfile.BLOCKSIZE))
        index, name = index_of(self._columns, 3), f"{self._stem}.index.npy"
        np.save(self._folder / name, index)
        counts = {"bytes": self._bytes, "documents": index.shape[1], "tokens": self._tokens}
        self.shards.append(Shard(file=f"{self._stem}.tar", index=name, index_crc32=zlib.crc32(index.data), **counts))


def index_of(columns: array, rows: int) -> np.ndarray:
    return np.array(columns, "<i8").reshape(-1, rows).T.copy()


def _tar_header(name: bytes, size: int) -> bytes:
    """What `tarfile` would give, which alone would take half of the writer's time."""
    octal, blank = b"%011o" % size, BLANK_HEADER
    checksum = b"%06o" % (int(blank[148:154], 8) + sum(name) + sum(octal) - sum(blank[124:135]))
    return b"".join((name, blank[len(name) : 124], octal, blank[135:148], checksum, blank[154:]))


@lru_cache(8192)
def _npy_header(count: int) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": TOKEN.str, "fortran_order": False, "shape": (count,)})
    return header.getvalue()


def write_manifest(out: Path, shards: list[Shard], tokenizer: Tokenizer, **notes: Any) -> Manifest:
    """Comes last: a folder with a manifest is complete."""
    for file, content in tokenizer.files.items():
        write_atomically(out / file, content)
    checksums = {file: zlib.crc32(content) for file, content in tokenizer.files.items()}
    fields = {"tokenizer": tokenizer.record, "tokenizer_crc32": checksums, "shards": shards}
    manifest = Manifest.model_validate(fields | notes)
    write_atomically(out / MANIFEST, manifest.model_dump_json(indent=1).encode())
    return manifest


def write_shards(
    documents: Iterable[np.ndarray], out: Path, tokenizer: Tokenizer, shard_tokens: int = SHARD_TOKENS
) -> Manifest:
    """`documents` are token ids without an EOS. Each gets the tokenizer's BOS, unless it has it already."""
    with filling(out, last=MANIFEST) as draft:
        with closing(ShardWriter(draft, "shard", shard_tokens)) as writer:
            for document in documents:
                writer.add(tokenizer.with_bos(document))
        if not writer.shards:
            raise UserError(NO_DOCUMENT)
        return write_manifest(draft, writer.shards, tokenizer)
