"""Find the files that paths, URLs, folders, globs and brace patterns name."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from braceexpand import braceexpand

from longcarry.configs.data import is_url, without_credentials
from longcarry.configs.errors import UserError
from longcarry.data.files import remote
from longcarry.data.files.storage import File

MAX_EXPANSION = 1_000_000  # names that one brace pattern may stand for


class NoMatch(UserError):
    """A pattern names no file that can be read."""


def find_files(inputs: Sequence[str]) -> list[File]:
    return sorted_unique(files_by_pattern(inputs).values())


def files_by_pattern(inputs: Sequence[str]) -> dict[str, list[File]]:
    """Expand the braces, and list the files of each path or glob that results. Hidden files count only if named."""
    patterns = list(chain.from_iterable(map(_expand_braces, inputs)))
    found = {pattern: _matches(pattern) for pattern in patterns if not is_url(pattern)}
    urls = [pattern for pattern in patterns if is_url(pattern)]
    with ThreadPoolExecutor(remote.CONNECTIONS) as threads:
        found.update(zip(urls, threads.map(_matches, urls), strict=True))
    return found


def sorted_unique(groups: Iterable[list[File]]) -> list[File]:
    """Merge lists of files, so that every way to name the same files gives the same list."""
    by_real_path: dict[str, File] = {}
    for file in sorted(chain.from_iterable(groups), key=lambda file: file.path.split("/")):
        by_real_path.setdefault(real_path(file.path), file)
    return list(by_real_path.values())


def real_path(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def _split_at_existing(pattern: str) -> tuple[str, str]:
    """Split off the longest prefix that exists as it is spelt. Brackets and braces in it are ordinary characters."""
    if os.path.lexists(pattern):
        return pattern, ""
    folder_ends = (slash.end() for slash in re.finditer("/", pattern))
    end = max((end for end in folder_ends if os.path.lexists(pattern[:end])), default=0)
    return pattern[:end], pattern[end:]


def _expand_braces(given: str) -> list[str]:
    try:
        given = without_credentials(given) if is_url(given) else os.path.expanduser(given)  # noqa: PTH111
        existing, rest = _split_at_existing(given)
        endings = islice(braceexpand(rest, escape=False), MAX_EXPANSION + 1)
        patterns = [existing + ending for ending in endings]
    except ValueError as error:  # for credentials in a URL, and for unbalanced braces
        raise UserError(str(error)) from None
    if len(patterns) > MAX_EXPANSION:
        raise UserError(f"{given} stands for more than {MAX_EXPANSION:,} names; give a folder or a glob")
    return patterns


def _matches(pattern: str) -> list[File]:
    files = _remote_matches(pattern.rstrip("/")) if is_url(pattern) else _local_matches(pattern)
    if not files:
        raise NoMatch(f"{pattern} matches no file")
    return files


def _local_matches(pattern: str) -> list[File]:
    existing, rest = _split_at_existing(pattern)
    if existing and not rest:
        return list(_files_in(Path(existing).absolute()))
    files: list[File] = []
    for match in glob.glob(glob.escape(existing) + rest, recursive=True):  # noqa: PTH207
        files += _files_in(Path(match).absolute())
    return files


def _files_in(path: Path) -> Iterator[File]:
    if path.is_dir():
        for child in path.iterdir():
            if not child.name.startswith("."):
                yield from _files_in(child)
    elif path.is_file():
        yield File.at(str(path))
    else:
        raise UserError(f"{path} is a broken link, a pipe or a device; only files can be read")


def _remote_matches(pattern: str) -> list[File]:
    """Match against one recursive listing, because fsspec's own glob skips a folder that fails to answer."""
    from fsspec.utils import glob_translate

    protocol, _, path = pattern.partition("://")
    root = re.sub(r"/[^/]*[*\[].*", "", path)  # the folders before the first wildcard
    if any("**" in part and part != "**" for part in path.split("/")):
        raise UserError(f"{pattern}: ** stands for any folders, and only between slashes; write **/*.jsonl, for one")
    if protocol.startswith("http"):
        if "*" in path:
            raise UserError(f"{pattern}: a web server lists no files; name them, as in shard-{{000..127}}.tar")
        return [_remote_file(pattern)]
    try:
        listing = remote.with_retries(pattern, lambda system: system.find(f"{protocol}://{root}", detail=True))
    except remote.Forbidden as error:
        if root == path:  # one object can be read without the permission to list its bucket
            with suppress(NoMatch):
                return [_remote_file(pattern)]
        raise NoMatch(f"{error}. If they may read but not list, name the files, as in part-{{0..7}}.jsonl") from None
    except remote.Unavailable as error:
        raise NoMatch(str(error)) from None
    wanted = re.compile(f"{glob_translate(path)}|{glob_translate(f'{path}/**')}")
    visible = (name for name in listing if "/." not in name[len(root) :] and not name.endswith("/"))
    return [File.from_info(f"{protocol}://{name}", listing[name]) for name in visible if wanted.match(name)]


def _remote_file(url: str) -> File:
    try:
        return File.at(url)
    except remote.Unavailable as error:
        raise NoMatch(str(error)) from None
