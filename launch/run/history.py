"""The record of a run's starts, in its folder's history.jsonl."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from longcarry.configs.errors import UserError
from longcarry.configs.files import write_atomically
from longcarry.configs.load import HISTORY, RUN_CONFIG, is_run_config, load_config
from longcarry.configs.schema import Config
from longcarry.launch.checkpoint.stream import Stream


class Start(BaseModel):
    """One line of history.jsonl."""

    time: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    action: Literal["start", "resume", "branch", "found"]  # "found" describes a run that is older than its history
    step: int  # the last step that had been taken
    amended: list[str] = []  # the changes to what is learned
    changed: list[str] = []  # all other changes
    config: Config
    stream: Stream | None = None
    source_crc32: int | None = None  # of the weights of model.init_from


def read_history(run_dir: Path) -> list[Start]:
    """The run's starts, oldest first. A run that has only its config.yaml gets one entry for that."""
    path = run_dir / HISTORY
    if not path.exists():
        stored = run_dir / RUN_CONFIG
        if not is_run_config(stored):
            return []
        written = datetime.fromtimestamp(int(stored.stat().st_mtime), UTC)  # so that each reading gives the same
        return [Start(time=written, action="found", step=0, config=load_config(str(stored)))]
    return parse_history(path.read_bytes(), path)


def parse_history(data: bytes, place: Path | str) -> list[Start]:
    try:
        return [Start.model_validate_json(line) for line in data.splitlines()]
    except ValidationError:
        advice = f"; move it away, and {RUN_CONFIG} takes its place" if isinstance(place, Path) else ""
        raise UserError(f"{place} is damaged, or a newer longcarry wrote it{advice}") from None


def history_bytes(starts: list[Start]) -> bytes:
    return "".join(f"{start.model_dump_json()}\n" for start in starts).encode()


def write_history(run_dir: Path, starts: list[Start]) -> None:
    write_atomically(run_dir / HISTORY, history_bytes(starts))
