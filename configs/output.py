"""A command's output folder, which is filled whole or not at all, and never overwritten."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from longcarry.configs.errors import UserError

UNFINISHED = ".partial"  # the folder, inside the output, in which files are made
DRAFT = "longcarry-draft"
JOURNAL = "longcarry-journal"  # locked by the command at work; names the files that it has begun to move into place


def not_empty(out: Path) -> UserError:
    return UserError(f"{out} exists and is not an empty folder; choose another, or remove it")


@contextmanager
def filling(out: Path, last: str) -> Iterator[Path]:
    """Yields a folder whose files then move into `out`, the file `last` last, since that marks `out` as complete.

    A failure leaves `out` empty. What a killed command left is cleared away, and nothing else is.
    """
    work = out / UNFINISHED
    draft = work / DRAFT
    _require_only_our_files(out)
    work.mkdir(parents=True, exist_ok=True)
    with (work / JOURNAL).open("a", encoding="utf-8") as journal:
        _lock(journal, out)
        _require_only_our_files(out)  # another command may have finished in the meantime
        try:
            _take_back(out, journal)
            draft.mkdir()
            yield draft
            names = sorted((path.name for path in draft.iterdir()), key=lambda name: name == last)
            journal.write("\n".join(names))
            journal.flush()
            for path in (work / JOURNAL, *draft.iterdir()):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            for name in names:
                (draft / name).rename(out / name)
        except BaseException:
            _take_back(out, journal)
            raise
        finally:
            shutil.rmtree(work, ignore_errors=True)
    with suppress(OSError):  # NFS keeps the folder until the journal is closed
        work.rmdir()


def _require_only_our_files(out: Path) -> None:
    work = out / UNFINISHED
    if not out.exists():
        return
    if not out.is_dir() or work.is_file():
        raise not_empty(out)
    found = {path.name for path in out.iterdir()} - {UNFINISHED}
    begun = {path.name for path in work.glob("*")}
    if found - set(_moved(out)) or begun - {DRAFT, JOURNAL}:
        raise not_empty(out)


def _moved(out: Path) -> list[str]:
    try:
        return (out / UNFINISHED / JOURNAL).read_text("utf-8").splitlines()
    except FileNotFoundError:
        return []


def _take_back(out: Path, journal: IO[str]) -> None:
    for name in reversed(_moved(out)):
        (out / Path(name).name).unlink(missing_ok=True)
    journal.truncate(0)
    shutil.rmtree(out / UNFINISHED / DRAFT, ignore_errors=True)


def _lock(journal: IO[str], out: Path) -> None:
    """The lock dies with its process."""
    try:
        fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another command is writing {out}; wait for it, or choose another folder") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # some cluster file systems have no locks
            raise
