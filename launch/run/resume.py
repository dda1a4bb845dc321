"""Find the checkpoint that a run resumes from."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.launch.checkpoint.divergence import require_sound
from longcarry.launch.checkpoint.format import (
    Checkpoint,
    Damaged,
    by_step,
    is_checkpoint,
    read_checkpoint,
    verify,
)
from longcarry.launch.runtime.console import say


class Processes(Protocol):
    """The processes that share the checking of a checkpoint: a job's `Ranks`, or one process `Alone`."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def beat(self) -> None: ...

    def say(self, line: str) -> None: ...

    def gather(self, value: Any) -> list[Any]: ...

    def on_rank_zero[T](self, function: Callable[[], T]) -> T: ...


class Alone:
    rank = 0
    size = 1

    def beat(self) -> None:
        """Nothing watches for a hang."""

    def say(self, line: str) -> None:
        say(line)

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def on_rank_zero[T](self, function: Callable[[], T]) -> T:
        return function()


def find_checkpoint(config: Config, processes: Processes) -> Checkpoint | None:
    """The run's newest undamaged checkpoint. Until it has one, that of `checkpoint.branch_from`, if that is set."""
    origin = config.run_folder
    if not processes.on_rank_zero(lambda: by_step(origin / "checkpoints")):
        if config.checkpoint.branch_from is None:
            return None
        origin = Path(config.checkpoint.branch_from).expanduser().absolute()
    passed_over: list[Path] = []
    # The folder is listed anew each time, because a run that we branch from may still be saving and pruning.
    while path := processes.on_rank_zero(lambda: _newest(origin, passed_over)):
        fault = None
        try:
            checkpoint = read_checkpoint(path)
            files = list(checkpoint.record.crc32)
            for file in files[processes.rank :: processes.size]:
                verify(checkpoint, file)
                processes.beat()
        except Damaged as error:
            fault = str(error)
        faults = {found for found in processes.gather(fault) if found}
        if not faults:
            is_another_runs_newest = origin not in (config.run_folder, path)
            if is_another_runs_newest:
                require_sound(checkpoint)
            return checkpoint
        processes.say(f"passing over {path.name}: {'; '.join(sorted(faults))}")
        passed_over.append(path)
    if not passed_over:
        raise UserError(f"checkpoint.branch_from: {origin} is neither a checkpoint nor a run folder that has one")
    raise UserError(f"no checkpoint in {passed_over[0].parent} is whole; restore one, or choose another run_dir")


def _newest(origin: Path, passed_over: list[Path]) -> Path | None:
    paths = [origin] if is_checkpoint(origin) else list(by_step(origin / "checkpoints").values())
    return next((path for path in reversed(paths) if path not in passed_over), None)


def set_aside_after(folder: Path, step: int) -> None:
    """Rename the damaged checkpoints that were passed over, since their steps will be saved again."""
    for saved, path in by_step(folder).items():
        if saved > step:
            _set_aside(path)


def _set_aside(path: Path) -> None:
    aside = path.with_name(f"damaged-{path.name}")
    if aside.exists():
        _set_aside(aside)
    path.rename(aside)
