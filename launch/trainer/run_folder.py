"""The run folder: one job at a time, and only for the run that it holds."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from longcarry.configs.errors import UserError
from longcarry.configs.load import dump_config
from longcarry.configs.schema import BUILT_IN_CORPUS, Config
from longcarry.data.corpus import Corpus
from longcarry.launch.trainer.checkpoints import Record, complete, read_record, stream_of
from longcarry.launch.trainer.files import replace_durably
from longcarry.launch.trainer.ranks import Ranks


@contextmanager
def hold(run_dir: Path, ranks: Ranks) -> Iterator[None]:
    """The lock dies with its process, so a dead job blocks nobody."""
    if not ranks.is_first:
        yield
        return
    run_dir.mkdir(parents=True, exist_ok=True)
    with (run_dir / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is training in {run_dir}; stop it, or choose another run_dir") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            ranks.say(f"{run_dir} is on a file system without locks, so a second job there would go unnoticed")
        yield


def checkpoint_to_resume(run_dir: Path, config: Config, corpus: Corpus, ranks: Ranks) -> tuple[Path, Record] | None:
    """The newest checkpoint, if there is one. Refuses a config under which it would mean something else."""
    if ranks.is_first:
        (run_dir / "checkpoints").mkdir(exist_ok=True)
    found = ranks.gather(complete(run_dir / "checkpoints")[-1:] if ranks.is_first else None)[0]
    if not all(ranks.gather((run_dir / ".lock").exists())):
        raise UserError(f"run_dir {run_dir} must be on a file system that every node shares")
    if not found:
        return None
    record = read_record(found[0])
    then, now = record.stream, stream_of(corpus, config.data.lanes, config.seed)
    changes = [
        *_changes("model", record.model.model_dump(), config.model.model_dump()),
        *_changes("data.lanes", then.lanes, now.lanes),
        *_changes("seed", then.seed, now.seed),
    ]
    if then.fingerprint != now.fingerprint:
        changes.append(f"data.train, {corpus.folder}, holds other tokens")
    if changes:
        raise UserError(f"cannot resume {run_dir}: {'; '.join(changes)}. Change that back, or choose another run_dir")
    return found[0], record


def _changes(key: str, then: Any, now: Any) -> Iterator[str]:
    if isinstance(then, dict) and isinstance(now, dict):
        for name in then:
            yield from _changes(f"{key}.{name}", then[name], now[name])
    elif then != now:
        yield f"{key} was {then} and is now {now}"


def write_config(run_dir: Path, config: Config) -> None:
    """With absolute paths, so that `longcarry train RUN/config.yaml` resumes from any folder."""
    folders = {key: getattr(config.data, key) for key in ("train", "validation")}
    paths = {
        k: str(Path(path).expanduser().absolute()) for k, path in folders.items() if path not in (None, BUILT_IN_CORPUS)
    }
    resolved = config.model_copy(update={"run_dir": str(run_dir), "data": config.data.model_copy(update=paths)})
    replace_durably(run_dir / "config.yaml", dump_config(resolved).encode())
