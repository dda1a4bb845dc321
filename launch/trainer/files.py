"""Paths, and writes that outlast a crash."""

import os
from pathlib import Path


def absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().resolve())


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
