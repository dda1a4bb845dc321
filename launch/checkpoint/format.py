"""The checkpoint format, version 2, which says nothing of ranks or ZeRO stages. docs/training.md describes it."""

import fcntl
import json
import os
import re
import weakref
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from longcarry.configs.errors import UserError
from longcarry.configs.files import lock
from longcarry.configs.schema import CheckpointConfig, ModelConfig
from longcarry.data.tokenizer import TokenizerRecord
from longcarry.launch.checkpoint.stream import Stream
from longcarry.launch.optim.schedule import Schedules

RECORD = "checkpoint.json"
KEEP = "KEEP"  # a checkpoint with this file in it is never deleted
ORIGIN = ".origin"  # in a run folder: the download of a checkpoint that the run branches from
VERSION = 2
PARTS = ("weights", "optimizer", "lanes")


class Record(BaseModel):
    """The contents of checkpoint.json."""

    format: Literal["longcarry-checkpoint"] = "longcarry-checkpoint"
    version: int = VERSION
    step: int
    optimizer: str
    updates: dict[str, int]  # the steps that were not skipped, by group of weights
    tokens: int
    recent_losses: list[float]
    milestone: bool  # a milestone is never deleted, whatever a later job's config says
    branched_from: str | None
    model: ModelConfig
    tokenizer: TokenizerRecord
    stream: Stream
    schedules: Schedules = {}  # version 1 has none
    non_finite_steps: int = 0  # among the skipped steps in a row that led up to the checkpoint
    crc32: dict[str, int] = {}  # by file

    def to_bytes(self) -> bytes:
        fields = self.model_dump(mode="json")
        return json.dumps(fields | {"own_crc32": _checksum(fields)}, indent=1).encode()


@dataclass
class Checkpoint:
    """One from `read_checkpoint` holds a shared lock for as long as it lives, so that its run does not delete it."""

    path: Path
    record: Record
    url: str | None = None  # where it is, if it has yet to be downloaded to `path` or was downloaded from there

    @property
    def place(self) -> str:
        """Where the user knows it to be."""
        return self.url or str(self.path)

    def share_of(self, rank: int, ranks: int) -> list[str]:
        """The files that fall to one rank, when all share the work on them."""
        return list(self.record.crc32)[rank::ranks]

    def belongs_to(self, run_dir: Path) -> bool:
        return self.path.parent == run_dir / "checkpoints"


class Damaged(UserError):
    def __init__(self, file: Path | str) -> None:
        super().__init__(file)
        self.file = file

    def __str__(self) -> str:
        return f"{self.file} is damaged or missing"


def is_checkpoint(path: Path) -> bool:
    """Whether the folder is a checkpoint, even a damaged one."""
    return (path / RECORD).exists() or (path / "weights").is_dir()


def read_checkpoint(path: Path) -> Checkpoint:
    with ExitStack() as stack:
        try:
            file = stack.enter_context((path / RECORD).open("rb"))
            lock(file, fcntl.LOCK_SH)
            # Read it by name, and not from `file`, to notice if the run deleted it before we had the lock.
            data = (path / RECORD).read_bytes()
        except FileNotFoundError:
            raise Damaged(path / RECORD) from None
        checkpoint = Checkpoint(path, parse_record(data, path))
        weakref.finalize(checkpoint, stack.pop_all().close)
    return checkpoint


def parse_record(data: bytes, place: Path | str) -> Record:
    """`data` is the checkpoint.json of the checkpoint at `place`."""
    try:
        fields = json.loads(data)
        is_whole = fields.pop("own_crc32") == _checksum(fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        is_whole = False
    if not is_whole:
        raise Damaged(f"{place}/{RECORD}")
    if fields["version"] > VERSION:
        raise UserError(f"{place} has format version {fields['version']}; upgrade longcarry to read it")
    return Record.model_validate(fields)


def is_permanent(path: Path, config: CheckpointConfig) -> bool:
    """Whether the checkpoint is never to be deleted."""
    record = read_checkpoint(path).record
    return record.milestone or config.is_milestone(record.step) or (path / KEEP).exists()


def retry_if_pruned[T](choose_and_read: Callable[[], T]) -> T:
    """Call the function, and again if a live run has deleted the checkpoint between its listing and its reading."""
    while True:
        try:
            return choose_and_read()
        except Damaged as error:
            file = Path(error.file)
            if file.name != RECORD or os.path.lexists(file.parent):
                raise


def newest_checkpoint(folder: Path) -> Checkpoint | None:
    def read() -> Checkpoint | None:
        paths = by_step(folder)
        return read_checkpoint(paths[max(paths)]) if paths else None

    return retry_if_pruned(read)


def verify(checkpoint: Checkpoint, file: str) -> None:
    """Raise `Damaged` unless the file has the checksum that was recorded for it."""
    path = checkpoint.path / file
    crc32 = 0
    if path.exists():
        with path.open("rb") as stream:
            while block := stream.read(2**24):
                crc32 = zlib.crc32(block, crc32)
    if crc32 != checkpoint.record.crc32[file]:
        raise Damaged(path)


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def by_step(folder: Path) -> dict[int, Path]:
    """The checkpoints in a folder, oldest first."""
    numbered = [(step, path) for path in folder.glob("step-*") if (step := step_of(path.name)) is not None]
    return dict(sorted(numbered))


def step_of(name: str) -> int | None:
    """None if that is not the name of a checkpoint's folder."""
    return int(name.removeprefix("step-")) if re.fullmatch(r"step-\d+", name) else None


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def weight_file(name: str) -> str:
    return f"weights/{name}.safetensors"


def optimizer_file(name: str) -> str:
    return f"optimizer/{name}.safetensors"


def lane_file(lane: int) -> str:
    return f"lanes/{lane:06d}.safetensors"
