"""Checkpoints at a URL, which is laid out as a run folder is.

An object store cannot rename a folder in one step. So checkpoint.json is written last and removed first, and a
checkpoint without it counts as absent.
"""

import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.configs.files import fsync, move_into_place, write_atomically
from longcarry.data.tokenizer.spec import FILES
from longcarry.launch.checkpoint import urls
from longcarry.launch.checkpoint.format import (
    KEEP,
    PARTS,
    RECORD,
    Checkpoint,
    Damaged,
    Record,
    folder_name,
    parse_record,
    step_of,
    verify,
)


def url_of(run_url: str, step: int) -> str:
    return f"{run_url}/checkpoints/{folder_name(step)}"


def contents_by_step(run_url: str) -> dict[int, set[str]]:
    """The names in each checkpoint's folder, oldest first, whether or not the checkpoint is complete."""
    steps = sorted(filter(None, map(step_of, urls.names(f"{run_url}/checkpoints"))))
    return {step: urls.names(url_of(run_url, step)) for step in steps}


def complete_by_step(run_url: str) -> dict[int, str]:
    """The URLs of a run's checkpoints, oldest first."""
    return {step: url_of(run_url, step) for step, names in contents_by_step(run_url).items() if RECORD in names}


def checkpoints_at(url: str) -> list[str]:
    """The URL itself if it is a checkpoint's, or else those of the run's checkpoints, oldest first."""
    return [url] if RECORD in urls.names(url) else list(complete_by_step(url).values())


def read_record(url: str) -> Record:
    record = parse_record(urls.read(f"{url}/{RECORD}") or b"", url)
    for file in record.crc32:  # these names become paths on this machine
        if not re.fullmatch(rf"({'|'.join(PARTS)})/[^/]+\.safetensors", file):
            raise Damaged(f"{url}/{RECORD}")
    return record


def describe(url: str, run_dir: Path) -> Checkpoint:
    """Read only the record. The checkpoint's path is the one that it would have in `run_dir`."""
    record = read_record(url)
    return Checkpoint(run_dir / "checkpoints" / folder_name(record.step), record, url)


def download(checkpoint: Checkpoint, file: str) -> None:
    """Fetch one file into `checkpoint.path` and verify it, unless an earlier attempt has left it there whole."""
    with suppress(Damaged):
        return verify(checkpoint, file)
    url = f"{checkpoint.url}/{file}"
    path = checkpoint.path / file
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")  # several commands may fill the cache at once
    try:
        if urls.download(url, partial):
            move_into_place(partial, path)
        verify(checkpoint, file)
    except Damaged:
        raise Damaged(url) from None
    finally:
        partial.unlink(missing_ok=True)


def complete_download(checkpoint: Checkpoint) -> None:
    """Call it once the files are in `checkpoint.path`."""
    assert checkpoint.url is not None
    download_missing(checkpoint.url, checkpoint.path, [KEEP])
    write_atomically(checkpoint.path / RECORD, checkpoint.record.to_bytes())
    for folder in (*checkpoint.path.glob("*/"), checkpoint.path):
        fsync(folder)


def download_tokenizer(checkpoint: Checkpoint, run_dir: Path) -> None:
    """Fetch the copy that the checkpoint's run has kept, if the checkpoint still lies in a run."""
    assert checkpoint.url is not None
    folder = checkpoint.url.rpartition("/")[0]
    if folder.endswith("/checkpoints"):
        download_missing(f"{folder.removesuffix('/checkpoints')}/tokenizer", run_dir / "tokenizer", FILES)


def download_missing(url: str, folder: Path, files: Iterable[str]) -> None:
    """Fetch those of the small files that the URL has and the folder lacks."""
    for file in files:
        if not (folder / file).exists() and (data := urls.read(f"{url}/{file}")) is not None:
            write_atomically(folder / file, data)


def arrived(checkpoint: Checkpoint, url: str) -> set[str]:
    """The files of a checkpoint that are at `url` in their full size."""
    sizes = urls.sizes(url)
    return {file for file in checkpoint.record.crc32 if sizes.get(file) == (checkpoint.path / file).stat().st_size}


def complete_upload(checkpoint: Checkpoint, url: str) -> None:
    """Call it once every rank has reported its files. Only now does the checkpoint at `url` count."""
    if missing := checkpoint.record.crc32.keys() - arrived(checkpoint, url):
        raise UserError(f"{url}/{min(missing)} was uploaded, but is not there; do all nodes see the same store?")
    urls.write(f"{url}/{RECORD}", (checkpoint.path / RECORD).read_bytes())


def remove(url: str) -> None:
    urls.remove(f"{url}/{RECORD}")
    urls.remove(url)


def set_aside(url: str) -> None:
    """Rename a checkpoint so that nothing resumes from it or deletes it."""
    folder, _, name = url.rpartition("/")
    aside = f"{folder}/superseded-{name}-{uuid.uuid4().hex[:8]}"
    urls.move(f"{url}/{RECORD}", f"{aside}/{RECORD}")
    urls.move(url, aside)
