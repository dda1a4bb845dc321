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
        return [Start(action="found", step=0, config=load_config(str(stored)))]
    try:
        return [Start.model_validate_json(line) for line in path.read_bytes().splitlines()]
    except ValidationError:
        raise UserError(
            f"{path} is damaged, or a newer longcarry wrote it; move it away, and {RUN_CONFIG} takes its place"
        ) from None


def write_history(run_dir: Path, starts: list[Start]) -> None:
    lines = "".join(f"{start.model_dump_json()}\n" for start in starts)
    write_atomically(run_dir / HISTORY, lines.encode())
