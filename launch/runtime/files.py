"""Paths, locks, and writes that outlast a crash."""

import errno
import fcntl
import os
from pathlib import Path
from typing import IO


def absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().resolve())


def lock(file: IO[bytes], how: int) -> bool:
    """As `flock`. False on a file system without locks, such as some Lustre mounts."""
    try:
        fcntl.flock(file, how)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_durably(path: Path, data: bytes) -> None:
    """Leaves the old contents or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    write_durably(partial, data)
    partial.replace(path)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
