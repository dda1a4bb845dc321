"""Paths that mean the same from any working folder."""

from pathlib import Path

from longcarry.configs.data import is_url


def absolute(path: str | None) -> str | None:
    if not path or is_url(path):
        return path
    return str(Path(path).expanduser().resolve())
