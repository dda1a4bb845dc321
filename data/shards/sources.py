"""Open the corpus that a source in the config names, whether its shards are ours or another tool's."""

import os
import re
from pathlib import Path

from longcarry.configs.data import Source, is_url
from longcarry.configs.errors import UserError
from longcarry.configs.output import UNFINISHED
from longcarry.data.files.listing import NoMatch, files_by_pattern, sorted_unique
from longcarry.data.files.storage import File
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.external import open_external
from longcarry.data.shards.manifest import HOW_TO_SHARD, Manifest

PATTERN_OR_TAR = re.compile(r"[*{\[]|\.(tar|tgz|txz|tbz2?|tzst|tar\.\w+)$")
UNREADABLE_TAR = re.compile(r"\.tar\.(lzma|lz4?|lzo|br|z|zip|7z)$", re.IGNORECASE)


def open_source(source: Source, lanes: int, tokenizer: str | None, prepare: bool = True) -> Corpus:
    """`tokenizer` is for shards that do not record one. The caller checks that the corpus's own suits the model."""
    paths = [full_path(path) for path in source.paths]
    name = paths[0] if len(paths) == 1 else f"{paths[0]}, …"
    corpus = _own_folder(name, lanes) if len(paths) == 1 else None
    if corpus is None:
        tars = _find_tars(name, paths)
        corpus = _own_shards(tars, lanes)
        if corpus is None:
            return open_external(name, tars, source, lanes, tokenizer)
    if prepare:
        corpus.prepare()
    return corpus


def full_path(path: str) -> str:
    return path.rstrip("/") if is_url(path) else str(Path(path).expanduser().absolute())


def may_be_folder(path: str) -> bool:
    return not PATTERN_OR_TAR.search(path) if is_url(path) else os.path.isdir(path)  # noqa: PTH112


def _own_folder(path: str, lanes: int) -> Corpus | None:
    manifest = Manifest.find(path) if may_be_folder(path) else None
    return Corpus(path, lanes, manifest) if manifest else None


def _find_tars(name: str, paths: list[str]) -> list[File]:
    for path in paths:
        _require_finished(path)
    try:
        found = files_by_pattern(paths)
    except NoMatch as error:
        raise UserError(f"{name} is not a folder of shards: {error}. {HOW_TO_SHARD}") from None
    tars = sorted_unique(map(_only_tars, found.values()))
    if not tars:
        raise UserError(f"{name} is not a folder of shards: it has no manifest and no .tar file. {HOW_TO_SHARD}")
    # Other files in a folder or a glob are left out, unless the user evidently meant them to be read.
    for pattern, files in found.items():
        is_named = files[0].path == (pattern if is_url(pattern) else str(Path(pattern)))
        for file in files:
            if file.kind != ".tar" and (is_named or UNREADABLE_TAR.search(file.path)):
                raise UserError(
                    f"{file.path} is no tar that can be read (.tar, .tar.gz, .tar.zst, .tar.bz2 or .tar.xz); "
                    "leave it out, or unpack it and make shards of its documents with `longcarry shard`"
                )
    return tars


def _only_tars(files: list[File]) -> list[File]:
    return [file for file in files if file.kind == ".tar"]


def _require_finished(folder: str) -> None:
    if os.path.lexists(f"{folder}/{UNFINISHED}"):
        raise UserError(f"{folder} is unfinished; run its `longcarry shard` command again")


def _own_shards(tars: list[File], lanes: int) -> Corpus | None:
    """Open tars of ours that were named one by one or by a pattern, with the manifest that lies beside them."""
    names: dict[str, set[str]] = {}
    for tar in tars:
        folder, _, file = tar.path.rpartition("/")
        names.setdefault(folder, set()).add(file)
    for folder, files in names.items():
        manifest = Manifest.find(folder)
        if not manifest:
            _require_finished(folder)
            continue
        others = [other for other in names if other != folder]
        if others:
            raise UserError(f"{folder} has a manifest of its own; give it and {others[0]} as sources of a mixture")
        unlisted = files - {shard.file for shard in manifest.shards}
        if unlisted:
            raise UserError(f"{folder}/{min(unlisted)} is not in the manifest beside it")
        shards = [shard for shard in manifest.shards if shard.file in files]
        return Corpus(folder, lanes, manifest.model_copy(update={"shards": shards}))
    return None
