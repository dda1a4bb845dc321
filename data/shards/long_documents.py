"""Documents that are too long to hold in memory. They are read a block at a time, and checked once for all lanes."""

import fcntl
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from longcarry.configs.data import is_url
from longcarry.configs.errors import UserError
from longcarry.configs.files import atomic_file, write_atomically
from longcarry.data.arithmetic import ceil_div
from longcarry.data.files.storage import BLOCK, read_range
from longcarry.data.shards.manifest import TOKEN


class Blocks(BaseModel):
    """Where a document's token ids lie, and the checksums with which any one block of them can be checked."""

    path: str
    offset: int
    size: int  # bytes
    width: int  # bytes in a block
    running: list[int] = [0]  # the running CRC before each block, and finally that of the whole document

    def read(self, block: int) -> bytes:
        begin = block * self.width
        return read_range(self.path, self.offset + begin, self.offset + min(self.size, begin + self.width))


class LongDocument:
    """Token ids that stay in their file, of which one block is held. A block is checked whenever it is read."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks
        self.crc32 = blocks.running[-1]
        self._held_block: int | None = None
        self._held_ids = np.empty(0, TOKEN)

    @classmethod
    def read_through(cls, path: str, offset: int, size: int) -> "LongDocument":
        """Read it once to find its blocks' checksums. The caller must compare `crc32` with the expected one."""
        blocks = Blocks(path=path, offset=offset, size=size, width=BLOCK)
        for block in range(ceil_div(size, BLOCK)):
            blocks.running.append(zlib.crc32(blocks.read(block), blocks.running[-1]))
        return cls(blocks)

    def __len__(self) -> int:
        return self.blocks.size // TOKEN.itemsize

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        width = self.blocks.width // TOKEN.itemsize
        ids = np.empty(max(0, stop - start), TOKEN)
        for block in range(start // width, ceil_div(stop, width)):
            low = max(start, block * width)
            high = min(stop, (block + 1) * width)
            ids[low - start : high - start] = self._block(block)[low - block * width : high - block * width]
        return ids

    def _block(self, block: int) -> np.ndarray:
        if self._held_block != block:
            data = self.blocks.read(block)
            if zlib.crc32(data, self.blocks.running[block]) != self.blocks.running[block + 1]:
                raise UserError(f"{self.blocks.path} is damaged: it has changed since it was checked")
            self._held_block = block
            self._held_ids = np.frombuffer(data, TOKEN)
        return self._held_ids


Document = np.ndarray | LongDocument


def read_once(stem: Path, read: Callable[[], Document]) -> Document:
    """Return the document that `read` gives, which only the first lane to ask has to read and check whole.

    Its blocks are recorded in the cache under `stem`, with a copy of the ids if these had to be decoded or tokenised.
    The other lanes then read only the blocks that they need.
    """
    record = stem.with_suffix(".blocks.json")
    known = _recorded(record)
    if known:
        return known
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        lock = stem.with_suffix(".lock").open("w")
    except OSError:  # local shards need no cache, so a read-only one only costs time
        return read()
    with lock:
        with suppress(OSError):  # on a file system without locks, several lanes do the same work
            fcntl.flock(lock, fcntl.LOCK_EX)
        known = _recorded(record)  # another lane may have read it while this one waited
        if known:
            return known
        document = read()
        if not isinstance(document, LongDocument):
            document = _copy_to_cache(document, stem.with_suffix(".ids"))
        write_atomically(record, document.blocks.model_dump_json().encode())
        return document


def _recorded(record: Path) -> LongDocument | None:
    try:
        blocks = Blocks.model_validate_json(record.read_bytes())
    except (OSError, ValidationError):
        return None
    return LongDocument(blocks) if is_url(blocks.path) or Path(blocks.path).exists() else None


def _copy_to_cache(ids: np.ndarray, path: Path) -> LongDocument:
    blocks = Blocks(path=str(path), offset=0, size=len(ids) * TOKEN.itemsize, width=BLOCK)
    width = BLOCK // TOKEN.itemsize
    with atomic_file(path) as file:
        for begin in range(0, len(ids), width):
            data = ids[begin : begin + width].astype(TOKEN).tobytes()
            file.write(data)
            blocks.running.append(zlib.crc32(data, blocks.running[-1]))
    return LongDocument(blocks)
