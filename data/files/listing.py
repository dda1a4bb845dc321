"""The files that paths, URLs, folders, globs and brace patterns name."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from longcarry.configs.data import is_url, without_credentials
from longcarry.configs.errors import UserError
from longcarry.data.files import remote
from longcarry.data.files.storage import File

MAX_EXPANSION = 1_000_000


class NoMatch(UserError):
    pass


def find_files(inputs: Sequence[str]) -> list[File]:
    return each_once(files_by_pattern(inputs).values())


def files_by_pattern(inputs: Sequence[str]) -> dict[str, list[File]]:
    """By each file, folder or glob that the inputs give once braces are expanded. Hidden files must be named."""
    patterns = [pattern for given in inputs for pattern in _expand(given)]
    found = {pattern: _matches(pattern) for pattern in patterns if not is_url(pattern)}
    with ThreadPoolExecutor(remote.CONNECTIONS) as threads:
        urls = list(filter(is_url, patterns))
        return found | dict(zip(urls, threads.map(_matches, urls), strict=True))


def each_once(groups: Iterable[list[File]]) -> list[File]:
    """Sorted, so that every way to name the files gives the same list."""
    once: dict[str, File] = {}
    for file in sorted((file for files in groups for file in files), key=lambda file: file.path.split("/")):
        once.setdefault(real_path(file.path), file)
    return list(once.values())


def real_path(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def _literal_start(pattern: str) -> tuple[str, str]:
    """The part that exists as it is spelt, in which brackets and braces mean nothing, and the rest."""
    if os.path.lexists(pattern):
        return pattern, ""
    slashes = (slash.end() for slash in re.finditer("/", pattern))
    end = max((end for end in slashes if os.path.lexists(pattern[:end])), default=0)
    return pattern[:end], pattern[end:]


def _expand(given: str) -> list[str]:
    try:
        given = without_credentials(given) if is_url(given) else os.path.expanduser(given)  # noqa: PTH111
        start, rest = _literal_start(given)
        patterns = [start + end for end in islice(braceexpand(rest, escape=False), MAX_EXPANSION + 1)]
    except ValueError as error:  # also of unbalanced braces
        raise UserError(str(error)) from None
    if len(patterns) > MAX_EXPANSION:
        raise UserError(f"{given} stands for more than {MAX_EXPANSION:,} names; give a folder or a glob")
    return patterns


def _matches(pattern: str) -> list[File]:
    if not (files := _remote(pattern.rstrip("/")) if is_url(pattern) else _local(pattern)):
        raise NoMatch(f"{pattern} matches no file")
    return files


def _local(pattern: str) -> list[File]:
    start, rest = _literal_start(pattern)
    matches = glob.glob(glob.escape(start) + rest, recursive=True) if rest or not start else [start]  # noqa: PTH207
    return [file for match in matches for file in _files_in(Path(match).absolute())]


def _files_in(path: Path) -> Iterator[File]:
    if path.is_dir():
        yield from (file for child in path.iterdir() if not child.name.startswith(".") for file in _files_in(child))
    elif path.is_file():
        yield File.at(str(path))
    else:
        raise UserError(f"{path} is a broken link, a pipe or a device; only files can be read")


def _remote(pattern: str) -> list[File]:
    """From one recursive listing: fsspec's own glob passes over a folder that fails to answer."""
    from fsspec.utils import glob_translate

    protocol, _, path = pattern.partition("://")
    root = re.sub(r"/[^/]*[*\[].*", "", path)
    if any("**" in part and part != "**" for part in path.split("/")):
        raise UserError(f"{pattern}: ** stands for any folders, and only between slashes; write **/*.jsonl, for one")
    if protocol.startswith("http"):
        if "*" in path:
            raise UserError(f"{pattern}: a web server lists no files; name them, as in shard-{{000..127}}.tar")
        return [_named(pattern)]
    try:
        listing = remote.ask(pattern, lambda system: system.find(f"{protocol}://{root}", detail=True))
    except remote.Forbidden as error:
        if root == path:  # to read an object takes no permission to list its bucket
            with suppress(NoMatch):
                return [_named(pattern)]
        raise NoMatch(f"{error}. If they may read but not list, name the files, as in part-{{0..7}}.jsonl") from None
    except remote.Unavailable as error:
        raise NoMatch(str(error)) from None
    wanted = re.compile(f"{glob_translate(path)}|{glob_translate(f'{path}/**')}")
    visible = (name for name in listing if "/." not in name[len(root) :] and not name.endswith("/"))
    return [File.described(f"{protocol}://{name}", listing[name]) for name in visible if wanted.match(name)]


def _named(url: str) -> File:
    try:
        return File.at(url)
    except remote.Unavailable as error:
        raise NoMatch(str(error)) from None
