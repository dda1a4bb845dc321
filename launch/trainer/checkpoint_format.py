"""The checkpoint format, version 1, which says nothing of ranks or ZeRO stages. docs/training.md describes it."""

import json
import re
import zlib
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from longcarry.configs.errors import UserError
from longcarry.configs.schema import ModelConfig
from longcarry.data.manifest import TokenizerRecord
from longcarry.launch.trainer.stream import Stream

RECORD = "checkpoint.json"
VERSION = 1
PARTS = ("weights", "optimizer", "lanes")


class Record(BaseModel):
    format: Literal["longcarry-checkpoint"] = "longcarry-checkpoint"
    version: int = VERSION
    step: int
    optimizer: str
    updates: dict[str, int]  # by group
    tokens: int
    recent_losses: list[float]
    milestone: bool  # never deleted, whatever a later job's config says
    branched_from: str | None
    model: ModelConfig
    tokenizer: TokenizerRecord
    stream: Stream
    crc32: dict[str, int] = {}  # by file

    def to_bytes(self) -> bytes:
        fields = self.model_dump(mode="json")
        return json.dumps(fields | {"own_crc32": _checksum(fields)}, indent=1).encode()


class Checkpoint(NamedTuple):
    path: Path
    record: Record


class Damaged(UserError):
    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} is damaged or missing")


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        fields = json.loads((path / RECORD).read_bytes())
        if fields.pop("own_crc32") != _checksum(fields):
            raise Damaged(path / RECORD)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(path / RECORD) from None
    if fields["version"] > VERSION:
        raise UserError(f"{path} has format version {fields['version']}; upgrade longcarry to read it")
    return Checkpoint(path, Record.model_validate(fields))


def verify(checkpoint: Checkpoint, file: str) -> None:
    path, crc32 = checkpoint.path / file, 0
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
    paths = (path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return dict(sorted((int(path.name.removeprefix("step-")), path) for path in paths))


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def weight_file(name: str) -> str:
    return f"weights/{name}.safetensors"


def optimizer_file(name: str) -> str:
    return f"optimizer/{name}.safetensors"


def lane_file(lane: int) -> str:
    return f"lanes/{lane:06d}.safetensors"
