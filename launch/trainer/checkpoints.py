"""The checkpoint format, version 1, which says nothing of ranks or ZeRO stages. docs/training.md describes it."""

import json
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.configs.schema import ModelConfig
from longcarry.data.corpus import Corpus
from longcarry.data.lanes import Cursor
from longcarry.data.layout import Layout
from longcarry.launch.trainer.engine import MOMENTS, Engine
from longcarry.launch.trainer.files import sync_folder, write_durably
from longcarry.model.state import State

RECORD = "checkpoint.json"
VERSION = 1


class Stream(BaseModel):
    """What gives the cursors their meaning."""

    fingerprint: str
    span_tokens: int
    lanes: int
    seed: int


class Record(BaseModel):
    format: Literal["longcarry-checkpoint"] = "longcarry-checkpoint"
    version: int = VERSION
    step: int
    updates: int
    tokens: int
    model: ModelConfig
    tokenizer: dict[str, Any]
    stream: Stream
    crc32: dict[str, int]  # by file


class Progress(NamedTuple):
    """Where a run stands, as one rank holds it."""

    step: int
    tokens: int
    cursors: dict[int, Cursor]  # by lane
    states: list[State]  # by group of lanes


class Checkpoints:
    def __init__(self, folder: Path, engine: Engine, layout: Layout, corpus: Corpus) -> None:
        self.folder, self.engine, self.layout, self.corpus = folder, engine, layout, corpus

    def save(self, progress: Progress) -> None:
        """All ranks write their share into a hidden folder, which takes its name only when it is complete."""
        engine, ranks, config = self.engine, self.engine.ranks, self.engine.config
        partial = self.folder / ".partial"
        if ranks.is_first:
            shutil.rmtree(partial, ignore_errors=True)
            for part in ("weights", "optimizer", "lanes"):
                (partial / part).mkdir(parents=True)
        ranks.wait()
        crc32 = {}
        for file, tensors in self._files_to_write(progress):
            data = safetensors.torch.save({key: tensor.contiguous() for key, tensor in tensors.items()})
            write_durably(partial / file, data)
            crc32[file] = zlib.crc32(data)
        crc32 = {file: checksum for share in ranks.gather(crc32) for file, checksum in share.items()}
        if ranks.is_first:
            record = Record(
                step=progress.step,
                updates=engine.updates,
                tokens=progress.tokens,
                model=config.model,
                tokenizer=self.corpus.manifest.tokenizer.model_dump(),
                stream=stream_of(self.corpus, config.data.lanes, config.seed),
                crc32=dict(sorted(crc32.items())),
            )
            write_durably(partial / RECORD, record.model_dump_json(indent=1).encode())
            for part in ("weights", "optimizer", "lanes", "."):
                sync_folder(partial / part)
            partial.rename(self.folder / f"step-{progress.step:08d}")
            sync_folder(self.folder)
            for old in complete(self.folder)[: -config.checkpoint.keep]:
                shutil.rmtree(old.rename(partial))  # renamed first, so that no half-deleted one looks complete
        ranks.wait()

    def _files_to_write(self, progress: Progress) -> Iterator[tuple[str, Mapping[str, Tensor]]]:
        engine, ranks = self.engine, self.engine.ranks
        names = list(engine.parameters)
        # Gather one parameter for each rank, then let all write at once.
        for begin in range(0, len(names), ranks.size):
            mine: dict[str, dict[str, Tensor]] = {}
            for writer, name in enumerate(names[begin : begin + ranks.size]):
                for file, slots in ((_weight_file(name), ("weight",)), (_optimizer_file(name), MOMENTS)):
                    for slot in slots:
                        whole = engine.get(name, slot)
                        if writer == ranks.rank:
                            mine.setdefault(file, {})[slot] = whole.cpu()
            yield from mine.items()
        for lanes, state in zip(self.layout.groups, progress.states, strict=True):
            for row, lane in enumerate(lanes):
                filled = state.filled(row, int(state.position[row]))
                tensors = {key: tensor.to("cpu", copy=True) for key, tensor in filled.items()}
                yield _lane_file(lane), tensors | {"cursor": torch.tensor(progress.cursors[lane])}

    def load(self, path: Path, record: Record) -> Progress:
        engine = self.engine

        def read(file: str) -> dict[str, Tensor]:
            data = (path / file).read_bytes() if (path / file).exists() else b""
            if zlib.crc32(data) != record.crc32.get(file):
                raise UserError(_damaged(path / file, path))
            return safetensors.torch.load(data)

        engine.begin(lambda name, _: read(_weight_file(name))["weight"], record.updates)
        for name in engine.parameters:
            for slot, moment in read(_optimizer_file(name)).items():
                engine.put(name, slot, moment)
        progress = Progress(record.step, record.tokens, {}, [engine.zero_state() for _ in self.layout.groups])
        for lanes, state in zip(self.layout.groups, progress.states, strict=True):
            for row, lane in enumerate(lanes):
                saved = read(_lane_file(lane))
                progress.cursors[lane] = Cursor(*saved["cursor"].tolist())
                for key, view in state.filled(row, int(saved["position"])).items():
                    view.copy_(saved[key])
        return progress


def stream_of(corpus: Corpus, lanes: int, seed: int) -> Stream:
    return Stream(fingerprint=corpus.manifest.fingerprint, span_tokens=corpus.span_tokens, lanes=lanes, seed=seed)


def complete(folder: Path) -> list[Path]:
    """The checkpoints in a folder, oldest first."""
    return sorted(path for path in folder.glob("step-*") if re.fullmatch(r"step-\d{8}", path.name))


def read_record(path: Path) -> Record:
    try:
        record = json.loads((path / RECORD).read_bytes())
        if record["version"] > VERSION:
            raise UserError(f"{path} has format version {record['version']}; upgrade longcarry to read it")
        return Record.model_validate(record)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise UserError(_damaged(path / RECORD, path)) from None


def _damaged(file: Path, checkpoint: Path) -> str:
    return f"{file} is damaged or missing; move {checkpoint} away to resume from the checkpoint before it"


def _weight_file(name: str) -> str:
    return f"weights/{name}.safetensors"


def _optimizer_file(name: str) -> str:
    return f"optimizer/{name}.safetensors"


def _lane_file(lane: int) -> str:
    return f"lanes/{lane:06d}.safetensors"
