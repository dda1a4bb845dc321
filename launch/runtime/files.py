"""Paths that mean the same from any working folder."""

from pathlib import Path


def absolute(path: str | None) -> str | None:
    if not path:
        return path
    return str(Path(path).expanduser().resolve())
