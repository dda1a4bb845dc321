"""Atomic and durable writes, and file locks. They are here because every other package may import `configs`."""

import errno
import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

PARTIAL_FILES = "." + "[0-9a-f]" * 32  # a glob for the temporary names that `atomic_file` gives


def fsync(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> None:
    """Write a file in place and wait for the disk. A crash can leave a part, so use it only in a temporary folder."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def move_into_place(written: Path, path: Path) -> None:
    """Rename a finished file once it is on the disk, so that a crash cannot leave a part of it under `path`."""
    fsync(written)
    written.replace(path)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that replaces `path` only once it is complete. Several processes may write one path at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            yield file
        move_into_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """After a crash the file has its old contents or the new ones, never a part of either."""
    with atomic_file(path) as file:
        file.write(data)


def remove_partial_files(folder: Path) -> None:
    """Remove the temporary files that `atomic_file` had open when its process was killed."""
    for path in folder.glob(PARTIAL_FILES):
        path.unlink(missing_ok=True)


def lock(file: IO, how: int) -> bool:
    """Call `flock`, and return False on a file system that has no locks, such as some Lustre mounts."""
    try:
        fcntl.flock(file, how)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True
