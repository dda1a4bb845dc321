"""The run folder, which only one job may use at a time."""

import fcntl
import os
from pathlib import Path
from typing import IO

from longcarry.configs.errors import UserError
from longcarry.configs.files import lock, write_atomically
from longcarry.configs.load import METRICS, RUN_CONFIG, dump_config, is_run_config
from longcarry.configs.schema import Config
from longcarry.data.tokenizer import Tokenizer
from longcarry.data.tokenizer.spec import FILES
from longcarry.launch.runtime.console import say
from longcarry.launch.runtime.files import absolute

LOCK = ".lock"
TOKENIZER = "tokenizer"


def hold(run_dir: Path) -> IO[bytes]:
    """Lock the folder until the returned file is closed. The lock ends with its process, so a dead job blocks none."""
    require_usable(run_dir)
    (run_dir / "checkpoints").mkdir(parents=True, exist_ok=True)
    file = (run_dir / LOCK).open("wb")
    if not _lock_against_jobs(file, fcntl.LOCK_EX, run_dir):
        say(
            f"{run_dir} is on a file system without locks, so neither a second job nor a command that reads "
            "one of its checkpoints would be noticed"
        )
    return file


def require_usable(run_dir: Path) -> None:
    """Check, without writing anything, that the folder can be written and that no job is training in it."""
    existing = next(folder for folder in (run_dir, *run_dir.parents) if folder.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise UserError(f"run_dir {run_dir} cannot be used: {existing} is not a folder that you can write in")
    if (run_dir / LOCK).exists():
        with (run_dir / LOCK).open("rb") as file:
            _lock_against_jobs(file, fcntl.LOCK_SH, run_dir)


def require_nothing_in_the_way(run_dir: Path) -> None:
    """Refuse to start a new run in a folder where it would overwrite the user's files."""
    for path in (run_dir / METRICS, run_dir / TOKENIZER):
        if path.exists():
            raise UserError(f"a new run would overwrite {path}; move that away, or choose another run_dir")


def _lock_against_jobs(file: IO[bytes], kind: int, run_dir: Path) -> bool:
    try:
        return lock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another job is training in {run_dir}; stop it, or choose another run_dir") from None


def copy_own_config(run_dir: Path) -> None:
    """Keep a copy of a config.yaml that the user wrote in this folder, as the run is about to replace it."""
    path = run_dir / RUN_CONFIG
    if path.exists() and not is_run_config(path):
        write_atomically(run_dir / "config.as-given.yaml", path.read_bytes())


def write_config(config: Config) -> None:
    write_atomically(config.run_folder / RUN_CONFIG, dump_config(resolved(config)).encode())


def write_tokenizer(run_dir: Path, tokenizer: Tokenizer) -> None:
    """Keep a copy of the tokenizer, so that an export needs neither the shards nor the hub."""
    for name, content in tokenizer.files.items():
        (run_dir / TOKENIZER).mkdir(exist_ok=True)
        write_atomically(run_dir / TOKENIZER / name, content)
    for name in set(FILES) - set(tokenizer.files):  # left by an earlier start that saved nothing
        (run_dir / TOKENIZER / name).unlink(missing_ok=True)


def resolved(config: Config) -> Config:
    """The config with absolute paths, so that it means the same from any working folder."""
    checkpoint = config.checkpoint.model_copy(update={"branch_from": absolute(config.checkpoint.branch_from)})
    model = config.model
    if model.init_from and Path(model.init_from).expanduser().exists():  # or else it is a hub name
        model = model.model_copy(update={"init_from": absolute(model.init_from)})
    moved = {"model": model, "data": config.data.absolute(), "checkpoint": checkpoint}
    return config.model_copy(update={"run_dir": str(config.run_folder), **moved})
