"""Paths that mean the same from any working folder."""

from pathlib import Path


def absolute(path: str | None) -> str | None:
    return path and str(Path(path).expanduser().resolve())
