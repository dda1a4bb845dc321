"""A command's output folder, which is filled completely or not at all, and is never overwritten."""

import fcntl
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from longcarry.configs.errors import UserError
from longcarry.configs.files import fsync, lock

UNFINISHED = ".partial"  # the folder, inside the output, in which files are made
DRAFT = "longcarry-draft"
JOURNAL = "longcarry-journal"  # locked by the command at work; names the files that it has begun to move into place


def require_empty(out: Path, allowed: Collection[str] = (), allowed_unfinished: Collection[str] = ()) -> None:
    """Refuse an output folder that holds anything but the `allowed` names.

    `allowed_unfinished` are the names that may be in its UNFINISHED folder, if that is itself allowed.
    """
    if not (_holds_only(out, allowed) and _holds_only(out / UNFINISHED, allowed_unfinished)):
        raise UserError(f"{out} exists and is not an empty folder; choose another, or remove it")


def names_in(folder: Path) -> set[str]:
    """List a folder that another process may remove at any time. What is missing, or is a file, holds nothing."""
    try:
        return {path.name for path in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def _holds_only(folder: Path, names: Collection[str]) -> bool:
    if folder.exists() and not folder.is_dir():
        return False
    return names_in(folder).issubset(names)


@contextmanager
def filling(out: Path, last: str) -> Iterator[Path]:
    """Yield a draft folder, whose files then move into `out`. The file `last` moves last, to mark `out` as complete.

    A failure leaves `out` empty. What a killed command left behind is cleared away, and nothing else is.
    """
    work = out / UNFINISHED
    draft = work / DRAFT
    _require_only_our_files(out)
    work.mkdir(parents=True, exist_ok=True)
    with (work / JOURNAL).open("a", encoding="utf-8") as journal:
        _lock_journal(journal, out)
        _require_only_our_files(out)  # another command may have finished in the meantime
        try:
            _roll_back(out, journal)
            draft.mkdir()
            yield draft
            _commit(out, journal, last)
        except BaseException:
            _roll_back(out, journal)
            raise
        finally:
            shutil.rmtree(work, ignore_errors=True)
    with suppress(OSError):  # NFS keeps the folder until the journal is closed
        work.rmdir()


def _require_only_our_files(out: Path) -> None:
    require_empty(out, allowed={UNFINISHED, *_journalled_names(out)}, allowed_unfinished={DRAFT, JOURNAL})


def _journalled_names(out: Path) -> list[str]:
    """Return the files that an earlier command had begun to move into `out`."""
    try:
        return (out / UNFINISHED / JOURNAL).read_text("utf-8").splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return []


def _commit(out: Path, journal: IO[str], last: str) -> None:
    """Move the draft's files into `out`. They are journalled first, so that a move that is killed can be undone."""
    draft = out / UNFINISHED / DRAFT
    names = sorted((path.name for path in draft.iterdir()), key=lambda name: name == last)
    journal.write("\n".join(names))
    journal.flush()
    fsync(out / UNFINISHED / JOURNAL)
    for name in names:
        fsync(draft / name)
    for name in names:
        (draft / name).rename(out / name)


def _roll_back(out: Path, journal: IO[str]) -> None:
    for name in reversed(_journalled_names(out)):
        (out / Path(name).name).unlink(missing_ok=True)
    journal.truncate(0)
    shutil.rmtree(out / UNFINISHED / DRAFT, ignore_errors=True)


def _lock_journal(journal: IO[str], out: Path) -> None:
    """The lock ends with its process, so a killed command blocks nobody."""
    try:
        lock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another command is writing {out}; wait for it, or choose another folder") from None
