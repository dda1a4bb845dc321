"""The copy of a run at `checkpoint.url`: whether it is this run's, and how a lost run folder comes back from it.

The history identifies a run. The copy is this run's if its history is the beginning of the one in the run folder.
"""

import uuid
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.configs.load import HISTORY, METRICS, RUN_CONFIG
from longcarry.configs.schema import Config
from longcarry.launch.checkpoint import remote, urls
from longcarry.launch.checkpoint.format import by_step
from longcarry.launch.run.history import Start, history_bytes, parse_history, read_history, write_history
from longcarry.launch.run.run_folder import TOKENIZER, copy_own_config
from longcarry.launch.runtime.console import say
from longcarry.launch.runtime.device_choice import RUN_FILE

# These are copied besides the history and the checkpoints.
RUN_FILES = (RUN_CONFIG, METRICS, RUN_FILE)
RUN_FOLDERS = (TOKENIZER, "tensorboard")

ADVICE = "give this run a checkpoint.url of its own, or checkpoint.url=null"


def history_at(url: str | None) -> list[Start]:
    data = urls.read(f"{url}/{HISTORY}") if url else None
    return parse_history(data or b"", f"{url}/{HISTORY}")


def starts_unknown_at(url: str, history: list[Start]) -> list[Start]:
    """The starts in `history` that the URL has yet to hear of. A URL that holds anything but this run is refused."""
    there = history_at(url)
    if not there and (taken := urls.names(url) & {"checkpoints", *RUN_FILES, *RUN_FOLDERS}):
        raise UserError(f"{url} already holds {', '.join(sorted(taken))}, and no {HISTORY} of this run; {ADVICE}")
    if history_bytes(there) != history_bytes(history[: len(there)]):
        raise UserError(
            f"{url} holds another run, or this one as it went on in another folder; {ADVICE}. "
            "To go on from what the URL holds, move the run folder away"
        )
    return history[len(there) :]


def is_superseded(step: int, unknown: list[Start]) -> bool:
    """Whether the run has gone back to before a checkpoint at the URL, in starts that the URL has yet to hear of."""
    return any(start.step < step for start in unknown)


def uploaded_checkpoints(config: Config, test_writing: bool) -> dict[int, str]:
    """The run's checkpoints at its URL, by step. A URL that the run cannot use is refused.

    A URL that has worked before may be out of reach for a while, and a run that has its own checkpoint goes on.
    """
    url = config.checkpoint.url
    if url is None:
        return {}
    run_dir = config.run_folder
    history = read_history(run_dir)
    try:
        uploaded = _own_checkpoints(url, run_dir, history)
        if test_writing:
            probe = f"{url}/.probe-{uuid.uuid4().hex}"
            urls.write(probe, b"")
            urls.remove(probe)
        return uploaded
    except urls.RequestFailed as error:
        has_worked = bool(history) and history[-1].config.checkpoint.url == url
        if not (has_worked and by_step(run_dir / "checkpoints")):
            raise UserError(f"checkpoint.url: {error}; check the address and your credentials") from None
        say(f"WARNING: checkpoint.url: {error}. The run goes on from its folder, and will keep trying to upload")
        return {}


def _own_checkpoints(url: str, run_dir: Path, history: list[Start]) -> dict[int, str]:
    if url.startswith("file:") and Path(url.removeprefix("file://")).resolve().is_relative_to(run_dir.resolve()):
        raise UserError(f"checkpoint.url must lie outside the run folder, {run_dir}")
    there = history_at(url)
    uploaded = remote.complete_by_step(url)
    is_lost = not (history or by_step(run_dir / "checkpoints"))
    if there:
        # A copy of a run or of its config inherits the URL, and must not take it from the original.
        original = there[-1].config.run_folder
        if (original / HISTORY).exists() and original.resolve() != run_dir.resolve():
            raise UserError(f"{url} belongs to the run in {original}; {ADVICE}")
        if is_lost and uploaded and original.name != run_dir.name:
            raise UserError(
                f"{url} belongs to the run {original}; {ADVICE}. "
                f"To resume that run, give a run_dir that is also named {original.name}"
            )
    unknown = starts_unknown_at(url, there if is_lost else history)
    return {step: place for step, place in uploaded.items() if not is_superseded(step, unknown)}


def restore_run_files(url: str, run_dir: Path) -> None:
    """Fetch what the run folder lacks. The history is first, so that a job killed here still knows the run."""
    if not read_history(run_dir):
        copy_own_config(run_dir)
        write_history(run_dir, history_at(url))
    remote.download_missing(url, run_dir, RUN_FILES)
    for folder in RUN_FOLDERS:
        remote.download_missing(f"{url}/{folder}", run_dir / folder, urls.names(f"{url}/{folder}"))
