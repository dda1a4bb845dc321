"""From a source in a config to a corpus."""

import os
import re
from pathlib import Path

from longcarry.configs.data import Source, is_url
from longcarry.configs.errors import UserError
from longcarry.data.files.listing import NoMatch, each_once, files_by_pattern
from longcarry.data.files.storage import File
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.external import open_external
from longcarry.data.shards.manifest import HOW_TO_SHARD, UNFINISHED, Manifest

PATTERN_OR_TAR = re.compile(r"[*{\[]|\.(tar|tgz|txz|tbz2?|tzst|tar\.\w+)$")
UNREADABLE_TAR = re.compile(r"\.tar\.(lzma|lz4?|lzo|br|z|zip|7z)$", re.IGNORECASE)


def open_source(source: Source, lanes: int, tokenizer: str | None, prepare: bool = True) -> Corpus:
    """`tokenizer` is for shards that do not record one. The caller checks that the corpus's own suits the model."""
    paths = [full_path(path) for path in source.paths]
    name = paths[0] + ", …" * (len(paths) > 1)
    if len(paths) == 1 and may_be_folder(name) and (manifest := Manifest.find(name)):
        corpus = Corpus(name, lanes, manifest)
    elif own := _own_shards(tars := _find_tars(name, paths), lanes):
        corpus = own
    else:
        return open_external(name, tars, source, lanes, tokenizer)
    if prepare:
        corpus.prepare()
    return corpus


def full_path(path: str) -> str:
    return path.rstrip("/") if is_url(path) else str(Path(path).expanduser().absolute())


def may_be_folder(path: str) -> bool:
    return not PATTERN_OR_TAR.search(path) if is_url(path) else os.path.isdir(path)  # noqa: PTH112


def _find_tars(name: str, paths: list[str]) -> list[File]:
    for path in paths:
        _require_finished(path)
    try:
        found, why = files_by_pattern(paths), "it has no manifest and no .tar file"
    except NoMatch as error:
        found, why = {}, str(error)
    if not (tars := each_once([file for file in files if file.kind == ".tar"] for files in found.values())):
        raise UserError(f"{name} is not a folder of shards: {why}. {HOW_TO_SHARD}")
    for pattern, files in found.items():
        is_named = files[0].path == (pattern if is_url(pattern) else str(Path(pattern)))
        for file in files:
            if file.kind != ".tar" and (is_named or UNREADABLE_TAR.search(file.path)):
                raise UserError(
                    f"{file.path} is no tar that can be read (.tar, .tar.gz, .tar.zst, .tar.bz2 or .tar.xz); "
                    "leave it out, or unpack it and make shards of its documents with `longcarry shard`"
                )
    return tars


def _require_finished(folder: str) -> None:
    if os.path.lexists(f"{folder}/{UNFINISHED}"):
        raise UserError(f"{folder} is unfinished; run its `longcarry shard` command again")


def _own_shards(tars: list[File], lanes: int) -> Corpus | None:
    """Tars that were named one by one or by a pattern keep the manifest that lies beside them."""
    names: dict[str, set[str]] = {}
    for tar in tars:
        folder, _, file = tar.path.rpartition("/")
        names.setdefault(folder, set()).add(file)
    for folder, files in names.items():
        if not (manifest := Manifest.find(folder)):
            _require_finished(folder)
            continue
        if others := [other for other in names if other != folder]:
            raise UserError(f"{folder} has a manifest of its own; give it and {others[0]} as sources of a mixture")
        if unlisted := files - {shard.file for shard in manifest.shards}:
            raise UserError(f"{folder}/{min(unlisted)} is not in the manifest beside it")
        shards = [shard for shard in manifest.shards if shard.file in files]
        return Corpus(folder, lanes, manifest.model_copy(update={"shards": shards}))
    return None
