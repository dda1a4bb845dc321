"""Find the checkpoint that a run resumes from."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from longcarry.configs.data import is_url
from longcarry.configs.errors import UserError
from longcarry.configs.files import fsync
from longcarry.configs.schema import Config
from longcarry.launch.checkpoint import remote
from longcarry.launch.checkpoint.divergence import require_sound
from longcarry.launch.checkpoint.format import (
    ORIGIN,
    Checkpoint,
    Damaged,
    by_step,
    is_checkpoint,
    read_checkpoint,
    verify,
)
from longcarry.launch.run.run_url import restore_run_files, uploaded_checkpoints
from longcarry.launch.runtime.console import say

type Place = Path | str  # a folder, or a URL
type Approve = Callable[[Checkpoint], object]  # raises a `UserError` if the run cannot start from that checkpoint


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


def find_checkpoint(config: Config, processes: Processes, approve: Approve | None = None) -> Checkpoint | None:
    """The run's newest undamaged checkpoint. Until it has one, that of `checkpoint.branch_from`, if that is set.

    One at a URL is downloaded once `approve` has accepted it. Without `approve`, only its record is read, and nothing
    is written anywhere.
    """
    run_dir = config.run_folder
    uploaded = processes.on_rank_zero(lambda: uploaded_checkpoints(config, test_writing=approve is not None))
    own_places = partial(_own_places, run_dir, uploaded)
    branch_from = config.checkpoint.branch_from
    origin: Place
    if processes.on_rank_zero(own_places):
        origin, places, download_to = run_dir, own_places, run_dir
    elif branch_from:
        origin = branch_from if is_url(branch_from) else Path(branch_from).expanduser().absolute()
        places, download_to = partial(_places_in, origin), run_dir / ORIGIN
    else:
        return None

    def open_checkpoint(place: Place) -> Checkpoint:
        if isinstance(place, Path):
            checkpoint = _verified(place, processes)
        else:
            checkpoint = processes.on_rank_zero(lambda: remote.describe(place, download_to))
        is_another_runs_newest = origin not in (run_dir, place)
        if is_another_runs_newest:
            require_sound(checkpoint)
        if checkpoint.url and approve:
            processes.on_rank_zero(lambda: approve(checkpoint))
            return _downloaded(checkpoint, config, processes)
        return checkpoint

    if checkpoint := _newest_whole(places, open_checkpoint, processes):
        return checkpoint
    raise UserError(f"checkpoint.branch_from: {origin} is neither a checkpoint nor a run folder that has one")


def find_checkpoint_in(run_dir: Path, processes: Processes) -> Checkpoint | None:
    """The newest undamaged checkpoint in the run folder itself."""
    return _newest_whole(partial(_places_in, run_dir), lambda place: _verified(Path(place), processes), processes)


def _newest_whole(
    places: Callable[[], list[Place]], open_checkpoint: Callable[[Place], Checkpoint], processes: Processes
) -> Checkpoint | None:
    """`places` lists the checkpoints, oldest first. Returns None if it lists none."""
    passed_over: list[Place] = []

    def newest() -> Place | None:
        return next((place for place in reversed(places()) if place not in passed_over), None)

    # They are listed anew each time, because a run that we branch from may still be saving and pruning.
    while place := processes.on_rank_zero(newest):
        try:
            return open_checkpoint(place)
        except Damaged as error:
            processes.say(f"passing over {Path(place).name}: {error}")
            passed_over.append(place)
    if passed_over:
        folder = str(passed_over[0]).rpartition("/")[0]
        raise UserError(f"no checkpoint in {folder} is whole; restore one, or choose another run_dir")
    return None


def _own_places(run_dir: Path, uploaded: dict[int, str]) -> list[Place]:
    """Where a step is both at the URL and in the folder, the folder's counts as the newer, so it is tried first."""
    numbered: list[tuple[int, Place]] = [*uploaded.items(), *by_step(run_dir / "checkpoints").items()]
    return [place for _, place in sorted(numbered, key=lambda pair: pair[0])]


def _places_in(origin: Place) -> list[Place]:
    if isinstance(origin, str):
        return list(remote.checkpoints_at(origin))
    return [origin] if is_checkpoint(origin) else list(by_step(origin / "checkpoints").values())


def _verified(path: Path, processes: Processes) -> Checkpoint:
    return _for_each_file(lambda: read_checkpoint(path), verify, processes)


def _for_each_file(
    read: Callable[[], Checkpoint], action: Callable[[Checkpoint, str], None], processes: Processes
) -> Checkpoint:
    """Share the files among the processes. If one of them meets an error, all raise it."""
    fault = None
    try:
        checkpoint = read()
        for file in checkpoint.share_of(processes.rank, processes.size):
            action(checkpoint, file)
            processes.beat()
    except UserError as error:
        fault = error
    for found in filter(None, processes.gather(fault)):
        raise found
    return checkpoint


def _downloaded(checkpoint: Checkpoint, config: Config, processes: Processes) -> Checkpoint:
    """Download it into a hidden folder, which is renamed once the run's other files are in place too."""
    path = checkpoint.path
    hidden = replace(checkpoint, path=config.run_folder / "checkpoints" / f".download-{path.name}")
    processes.say(f"downloading {checkpoint.url}")
    _for_each_file(lambda: hidden, remote.download, processes)

    def publish() -> None:
        remote.complete_download(hidden)
        if config.checkpoint.url and checkpoint.belongs_to(config.run_folder):
            restore_run_files(config.checkpoint.url, config.run_folder)
        else:
            shutil.rmtree(config.run_folder / ORIGIN, ignore_errors=True)
            remote.download_tokenizer(checkpoint, config.run_folder / ORIGIN)
        if path.exists():
            _set_aside(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        hidden.path.rename(path)
        fsync(path.parent)

    processes.on_rank_zero(publish)
    return checkpoint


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
