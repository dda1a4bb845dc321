"""Files and folders at an fsspec URL. A request that fails, after its client's own retries, raises `RequestFailed`."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from longcarry.configs.errors import UserError


class RequestFailed(UserError):
    """The store cannot be reached, or refuses the request."""


def names(url: str) -> set[str]:
    """The names in a folder. A folder that does not exist has none."""
    with _request("list", url) as (system, path), suppress(FileNotFoundError):
        return {PurePosixPath(entry).name for entry in system.ls(path, detail=False)}
    return set()


def sizes(url: str) -> dict[str, int]:
    """The size of each file under a folder, by its path from there."""
    with _request("list", url) as (system, path):
        found = system.find(path, detail=True)
    return {file.removeprefix(f"{path}/"): info["size"] for file, info in found.items()}


def read(url: str) -> bytes | None:
    """None if there is no such file."""
    with _request("read", url) as (system, path), suppress(FileNotFoundError):
        return system.cat_file(path)
    return None


def write(url: str, data: bytes) -> None:
    """The file has its old contents or the new ones, also in a store whose writes can be cut short."""
    with _request("write", url) as (system, path):
        partial = f"{path}.{uuid.uuid4().hex}"
        system.pipe_file(partial, data)
        system.mv(partial, path)


def upload(file: Path, url: str) -> None:
    with _request("write", url) as (system, path):
        system.put_file(str(file), path)


def download(url: str, file: Path) -> bool:
    """Returns False if there is no such file."""
    with _request(f"download, into {file.parent},", url) as (system, path), suppress(FileNotFoundError):
        system.get_file(path, str(file))
        return True
    return False


def move(url: str, new_url: str) -> None:
    """Move a file or a folder within one store."""
    with _request("move", url) as (system, path), _request("write", new_url) as (_, new_path):
        for file in system.find(path):
            system.mv(file, new_path + file.removeprefix(path))
    remove(url)


def remove(url: str) -> None:
    """Remove a file or a folder, if it exists."""
    with _request("delete", url) as (system, path), suppress(FileNotFoundError):
        system.rm(path, recursive=True)


@contextmanager
def _request(verb: str, url: str) -> Iterator[tuple[Any, str]]:
    """Yields the URL's file system, and its path there."""
    from fsspec.core import url_to_fs

    protocol = url.partition("://")[0]
    options = {"auto_mkdir": True} if protocol == "file" else {"use_listings_cache": False}
    try:
        opened = url_to_fs(url, **options)
    except Exception as error:  # fsspec says which package is missing, or that it knows no such protocol
        raise RequestFailed(f"cannot open {url}: {error}") from None
    try:
        yield opened
    except UserError:
        raise
    except Exception as error:  # each protocol's client has classes of its own
        raise RequestFailed(f"cannot {verb} {url}: {_fault(error)}") from None


def _fault(error: Exception) -> str:
    """The client's own message is left out, because it can hold a signed URL."""
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if isinstance(error, FileNotFoundError):
        return "there is no such bucket or folder"
    return type(error).__name__
