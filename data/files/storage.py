"""Reading a path or a URL alike, and writing a file whole or not at all."""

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


class File(NamedTuple):
    path: str  # or URL
    size: int
    version: str  # changes when the file does
    format: str | None = None  # where the user gave one; or else the name tells it

    @classmethod
    def at(cls, path: str) -> "File":
        if is_url(path):
            return cls.described(path, remote.describe(path))
        status = Path(path).stat()
        return cls(path, status.st_size, str(status.st_mtime_ns))

    @classmethod
    def described(cls, url: str, info: dict[str, Any]) -> "File":
        return cls(url, info["size"], str(info.get("ETag") or info.get("blob_id")))

    @property
    def compression(self) -> str | None:
        return compression.BY_SUFFIX.get(_split_suffix(self.path)[1].lower())

    @property
    def kind(self) -> str:
        """The suffix, or the one before that of a compression."""
        stem, suffix = _split_suffix(self.path.lower())
        if suffix in compression.TAR_SUFFIXES:
            return ".tar"
        return _split_suffix(stem)[1] if suffix in compression.BY_SUFFIX else suffix


def _split_suffix(path: str) -> tuple[str, str]:
    """As `Path.suffix` has it. A Path takes longer to build than a small file to read."""
    dot = path.rfind(".")
    return (path[:dot], path[dot:]) if dot > path.rfind("/") + 1 else (path, "")


def read_whole(path: str) -> bytes:
    return remote.fetch(path) if is_url(path) else Path(path).read_bytes()


def read_range(path: str, start: int, stop: int) -> bytes:
    if is_url(path):
        data = remote.fetch(path, start, stop) if stop > start else b""
    else:
        with open(path, "rb") as file:  # noqa: PTH123, as a Path takes longer to build than this to read
            file.seek(start)
            data = file.read(stop - start)
    if len(data) < stop - start:
        raise UserError(f"{path} is damaged: it ends before byte {stop}")
    return data


class _Ranges(io.RawIOBase):
    """Each read stands alone, so a dropped connection costs one block."""

    def __init__(self, file: File, on_read: Callable[[int], object]) -> None:
        self._file, self._on_read, self._position = file, on_read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), BLOCK, self._file.size - self._position))
        buffer[:count] = read_range(self._file.path, self._position, self._position + count)
        self._position += count
        self._on_read(count)
        return count


@contextmanager
def open_stream(file: File, on_read: Callable[[int], object] = int) -> Iterator["io.BufferedReader[Any]"]:
    """The file's contents, decompressed. `on_read` hears how many stored bytes each read took."""
    import pyarrow

    if file.compression and not file.size:  # which pyarrow takes for an empty stream
        raise UserError(f"{file.path} is damaged: it has no bytes, not even a {file.compression} header")
    try:
        with io.BufferedReader(_Ranges(file, on_read), min(BLOCK, file.size + 1)) as raw:
            if file.size < 1024 and raw.peek().startswith(LFS_POINTER):
                raise UserError(f"{file.path} is only a Git LFS pointer; fetch the file with `git lfs pull`")
            if file.compression and not compression.COMPRESSIONS[file.compression].signature.match(raw.peek()):
                raise UserError(
                    f"{file.path} is damaged: it has no {file.compression} header. "
                    "If it is not compressed, take that suffix off its name"
                )
            yield compression.decompressed(raw, file.compression) if file.compression else raw
    except EOFError:
        raise UserError(f"cannot read {file.path}: Truncated compressed stream") from None  # in pyarrow's words
    except (OSError, pyarrow.ArrowException, *compression.ERRORS) as error:
        raise UserError(f"cannot read {file.path}: {error}") from None


def digest(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "longcarry")
    return Path(os.environ.get("LONGCARRY_CACHE") or default).expanduser().absolute()
