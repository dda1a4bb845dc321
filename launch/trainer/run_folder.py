"""The run folder, which one job holds at a time."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.configs.load import differences, dump_config, load_config
from longcarry.configs.schema import Config
from longcarry.data.tokenizer import Tokenizer
from longcarry.data.tokenizer.spec import FILES
from longcarry.launch.trainer.files import absolute, replace_durably
from longcarry.launch.trainer.ranks import Ranks


@contextmanager
def hold(run_dir: Path, ranks: Ranks) -> Iterator[None]:
    """The lock dies with its process, so a dead job blocks nobody."""

    def lock() -> None:
        (run_dir / "checkpoints").mkdir(parents=True, exist_ok=True)
        try:
            fcntl.flock(stack.enter_context((run_dir / ".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is training in {run_dir}; stop it, or choose another run_dir") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            ranks.say(f"{run_dir} is on a file system without locks, so a second job there would go unnoticed")

    with ExitStack() as stack:
        ranks.first_says(lock)
        if not all(ranks.gather((run_dir / ".lock").exists())):
            raise UserError(f"run_dir {run_dir} must be on a file system that every node shares")
        yield


def changes(run_dir: Path, config: Config) -> list[str]:
    """Since the config was last written there."""
    try:
        before = load_config(str(run_dir / "config.yaml"))
    except UserError:
        return []
    return list(differences("", before.model_dump(), _resolved(run_dir, config).model_dump()))


def write_config(run_dir: Path, config: Config) -> None:
    replace_durably(run_dir / "config.yaml", dump_config(_resolved(run_dir, config)).encode())


def write_tokenizer(run_dir: Path, tokenizer: Tokenizer) -> None:
    """So that an export needs neither the shards nor the hub."""
    for name, content in tokenizer.files.items():
        (run_dir / "tokenizer").mkdir(exist_ok=True)
        replace_durably(run_dir / "tokenizer" / name, content)
    for name in set(FILES) - set(tokenizer.files):  # of an earlier start that saved nothing
        (run_dir / "tokenizer" / name).unlink(missing_ok=True)


def _resolved(run_dir: Path, config: Config) -> Config:
    """With absolute paths, so that `longcarry train RUN/config.yaml` resumes from any folder."""
    checkpoint = config.checkpoint.model_copy(update={"branch_from": absolute(config.checkpoint.branch_from)})
    model = config.model
    if model.init_from and Path(model.init_from).expanduser().exists():  # or else it is a hub name
        model = model.model_copy(update={"init_from": absolute(model.init_from)})
    moved = {"run_dir": str(run_dir), "model": model, "data": config.data.absolute(), "checkpoint": checkpoint}
    return config.model_copy(update=moved)
