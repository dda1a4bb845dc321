"""The checkpoint format, version 1, which says nothing of ranks or ZeRO stages. docs/training.md describes it."""

import json
import re
import zlib
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config, ModelConfig
from longcarry.data.lanes import Cursor, Place
from longcarry.data.manifest import TokenizerRecord
from longcarry.data.mixture import Mixture

RECORD = "checkpoint.json"
VERSION = 1
PARTS = ("weights", "optimizer", "lanes")


class SourceRecord(BaseModel):
    fingerprint: str
    share: float


class Stream(BaseModel):
    """What gives the cursors their meaning."""

    sources: dict[str, SourceRecord]  # in the order of a cursor's rows
    lanes: int
    seed: int

    def deals_as(self, other: "Stream") -> bool:
        """Whether a place in a source means the same in both."""
        return (self.lanes, self.seed) == (other.lanes, other.seed)

    def carry_over(self, rows: list[list[int]], now: "Stream") -> Cursor:
        """A lane's saved cursor. In another mixture each source keeps its place, and the shares count from here."""
        places = [Place(*row) for row in rows]
        if self == now:
            return tuple(places)
        known = {source.fingerprint: place for source, place in zip(self.sources.values(), places, strict=True)}
        return tuple(known.pop(source.fingerprint, Place())._replace(taken=0) for source in now.sources.values())


def stream_of(config: Config, mixture: Mixture) -> Stream:
    sources = {
        name: SourceRecord(fingerprint=corpus.manifest.fingerprint, share=share)
        for name, corpus, share in mixture.parts
    }
    return Stream(sources=sources, lanes=config.data.lanes, seed=config.seed)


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
