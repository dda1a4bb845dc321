"""Write documents as WebDataset shards, with their indexes and their manifest."""

import io
import logging
import tarfile
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.configs.files import write_atomically
from longcarry.configs.output import filling
from longcarry.data.files.storage import BLOCK
from longcarry.data.files.workers import batched_by_size
from longcarry.data.formats.webdataset_library import load_webdataset
from longcarry.data.shards.manifest import INDEX_ROWS, MANIFEST, TOKEN, Manifest, Shard, index_of
from longcarry.data.tokenizer import Tokenizer, Unencodable

SHARD_TOKENS = 100_000_000
BATCH_CHARACTERS = 4_000_000  # enough to keep the tokenizer's threads busy
NO_DOCUMENT = "the input holds no document with any text"


def tokenise(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Yield the ids of each text that is not blank. A text that the tokenizer cannot spell is logged and left out."""
    non_blank = (text for text in texts if text.strip())
    for batch in batched_by_size(non_blank, len, BATCH_CHARACTERS):
        for text, ids in zip(batch, tokenizer.try_encode(batch), strict=True):
            if isinstance(ids, Unencodable):
                logging.getLogger(__name__).warning(f"skipped the document that begins {text[:40]!r}: it {ids}")
            else:
                yield ids


def write_shards(
    documents: Iterable[np.ndarray], out: Path, tokenizer: Tokenizer, shard_tokens: int = SHARD_TOKENS
) -> Manifest:
    """Fill a new folder. `documents` are token ids without an EOS, and each gets the tokenizer's BOS if it lacks it."""
    with filling(out, last=MANIFEST) as draft:
        with closing(ShardWriter(draft, "shard", shard_tokens)) as writer:
            for document in documents:
                writer.add(tokenizer.with_bos(document))
        if not writer.shards:
            raise UserError(NO_DOCUMENT)
        return write_manifest(draft, writer.shards, tokenizer)


def write_manifest(
    out: Path, shards: list[Shard], tokenizer: Tokenizer, recipe: str | None = None, skipped: int = 0
) -> Manifest:
    """Write the tokenizer's files and then the manifest. Call it last, since a folder with a manifest is complete."""
    for name, content in tokenizer.files.items():
        write_atomically(out / name, content)
    fields = {
        "tokenizer": tokenizer.record,
        "tokenizer_crc32": {name: zlib.crc32(content) for name, content in tokenizer.files.items()},
        "recipe": recipe,
        "skipped": skipped,
        "shards": shards,
    }
    manifest = Manifest.model_validate(fields)
    write_atomically(out / MANIFEST, manifest.model_dump_json(indent=1).encode())
    return manifest


class ShardWriter:
    """Fills one shard after another. `shards` lists those that are complete."""

    def __init__(self, folder: Path, prefix: str, shard_tokens: int) -> None:
        self.shards: list[Shard] = []
        self._folder = folder
        self._prefix = prefix
        self._shard_tokens = shard_tokens
        self._current: _OpenShard | None = None

    def add(self, ids: np.ndarray) -> None:
        """Add one document, as token ids without an EOS."""
        if self._current is None:
            self._current = _OpenShard(self._folder, f"{self._prefix}-{len(self.shards):06d}")
        self._current.add(ids)
        if self._current.tokens >= self._shard_tokens:
            self.close()

    def close(self) -> None:
        """Finish the current shard. Another `add` would begin the next."""
        current = self._current
        self._current = None
        if current is not None:
            self.shards.append(current.finish())


class _OpenShard:
    """A tar that webdataset is writing, and the index of what it holds so far."""

    def __init__(self, folder: Path, stem: str) -> None:
        self.tokens = 0
        self._stem = stem
        self._path = folder / f"{stem}.tar"
        self._columns = array("q")
        # webdataset is given an open file, because it would take a path for a URL or a shell command.
        self._file = self._path.open("wb", buffering=2**18)
        # With a fixed time and no owner, the same documents always give the same bytes.
        self._tar = load_webdataset().TarWriter(self._file, user="", group="", mode=0o644, mtime=0, encoder=False)

    def add(self, ids: np.ndarray) -> None:
        number = len(self._columns) // INDEX_ROWS
        member = _npy_bytes(ids)
        self._tar.write({"__key__": f"{self._stem}/{number:09d}", "npy": member})
        archive = self._tar.tarstream
        archive.members.clear()  # `tarfile` would keep every header in memory

        header_size = len(member) - len(ids) * TOKEN.itemsize
        padding = -len(member) % tarfile.BLOCKSIZE
        member_offset = archive.offset - padding - len(member)
        checksum = zlib.crc32(memoryview(member)[header_size:])
        self.tokens += len(ids) + 1
        self._columns.extend((member_offset + header_size, self.tokens, checksum))

    def finish(self) -> Shard:
        with self._file:
            self._tar.close()
        index = index_of(self._columns, INDEX_ROWS)
        index_path = self._path.with_suffix(".index.npy")
        np.save(index_path, index)
        return Shard(
            file=self._path.name,
            index=index_path.name,
            bytes=self._path.stat().st_size,
            documents=index.shape[1],
            tokens=self.tokens,
            index_crc32=zlib.crc32(index.data),
        )


def _npy_bytes(ids: np.ndarray) -> bytes:
    """Return what `np.save` would write for the ids as TOKEN. A long document is converted a block at a time."""
    member = io.BytesIO()
    member.write(_npy_header(len(ids)))
    for begin in range(0, len(ids), BLOCK):
        member.write(np.ascontiguousarray(ids[begin : begin + BLOCK], TOKEN).data)
    return member.getvalue()


@lru_cache(8192)  # formatting a header takes longer than copying a short document
def _npy_header(count: int) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": TOKEN.str, "fortran_order": False, "shape": (count,)})
    return header.getvalue()
