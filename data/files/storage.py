"""Read paths and URLs alike, and find the cache folder."""

import hashlib
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from longcarry.configs.data import is_url
from longcarry.configs.errors import UserError
from longcarry.data.files import compression, remote

BLOCK = 2**22  # bytes in one read
LFS_POINTER = b"version https://git-lfs"

type OnRead = Callable[[int], object]  # is told how many stored bytes each read took


class File(NamedTuple):
    path: str  # or URL
    size: int
    version: str  # changes when the file does
    format: str | None = None  # set if the user gave one; otherwise the name tells the format

    @classmethod
    def at(cls, path: str) -> "File":
        if is_url(path):
            return cls.from_info(path, remote.describe(path))
        status = Path(path).stat()
        return cls(path, status.st_size, str(status.st_mtime_ns))

    @classmethod
    def from_info(cls, url: str, info: dict[str, Any]) -> "File":
        return cls(url, info["size"], str(info.get("ETag") or info.get("blob_id")))

    @property
    def compression(self) -> str | None:
        return compression.BY_SUFFIX.get(_split_suffix(self.path)[1].lower())

    @property
    def kind(self) -> str:
        """The suffix that tells the format: `.jsonl` for both `a.jsonl` and `a.jsonl.gz`."""
        stem, suffix = _split_suffix(self.path.lower())
        if suffix in compression.TAR_SUFFIXES:
            return ".tar"
        return _split_suffix(stem)[1] if suffix in compression.BY_SUFFIX else suffix


def _split_suffix(path: str) -> tuple[str, str]:
    """Split as `Path.suffix` does. Building a Path would take longer than reading a small file."""
    dot = path.rfind(".")
    return (path[:dot], path[dot:]) if dot > path.rfind("/") + 1 else (path, "")


def read_whole(path: str) -> bytes:
    return remote.fetch(path) if is_url(path) else Path(path).read_bytes()


def read_range(path: str, start: int, stop: int) -> bytes:
    if is_url(path):
        data = remote.fetch(path, start, stop) if stop > start else b""
    else:
        with open(path, "rb") as file:  # noqa: PTH123, because building a Path takes longer than this read
            file.seek(start)
            data = file.read(stop - start)
    if len(data) < stop - start:
        raise UserError(f"{path} is damaged: it ends before byte {stop}")
    return data


def ignore_progress(size: int) -> None:
    """The default `on_read`, for a caller that shows no progress."""


class _RangedReader(io.RawIOBase):
    """A file in which each read is a request of its own, so that a dropped connection costs only one block."""

    def __init__(self, file: File, on_read: OnRead) -> None:
        self._file = file
        self._on_read = on_read
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), BLOCK, self._file.size - self._position))
        buffer[:count] = read_range(self._file.path, self._position, self._position + count)
        self._position += count
        self._on_read(count)
        return count


@contextmanager
def open_stream(file: File, on_read: OnRead = ignore_progress) -> Iterator["io.BufferedReader[Any]"]:
    """Open the file's decompressed contents. Damage that is met while reading becomes a `UserError`."""
    import pyarrow

    if file.compression and not file.size:  # pyarrow would take this for an empty stream
        raise UserError(f"{file.path} is damaged: it has no bytes, not even a {file.compression} header")
    try:
        with io.BufferedReader(_RangedReader(file, on_read), min(BLOCK, file.size + 1)) as raw:
            if file.size < 1024 and raw.peek().startswith(LFS_POINTER):
                raise UserError(f"{file.path} is only a Git LFS pointer; fetch the file with `git lfs pull`")
            if file.compression and not compression.COMPRESSIONS[file.compression].signature.match(raw.peek()):
                raise UserError(
                    f"{file.path} is damaged: it has no {file.compression} header. "
                    "If it is not compressed, take that suffix off its name"
                )
            yield compression.decompressed(raw, file.compression) if file.compression else raw
    except EOFError:
        raise UserError(f"cannot read {file.path}: Truncated compressed stream") from None  # as pyarrow words it
    except (OSError, pyarrow.ArrowException, *compression.ERRORS) as error:
        raise UserError(f"cannot read {file.path}: {error}") from None


def digest(*identity: object) -> str:
    """Hash JSON values into a file name."""
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "longcarry")
    return Path(os.environ.get("LONGCARRY_CACHE") or default).expanduser().absolute()
