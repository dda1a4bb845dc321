"""Writes checkpoints in the background. A checkpoint is either complete or absent, whenever the job is killed."""

import fcntl
import json
import shutil
import threading
import time
import uuid
import zlib
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import safetensors.torch
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.configs.files import fsync, lock, write_durably
from longcarry.configs.schema import CheckpointConfig
from longcarry.launch.checkpoint.format import (
    KEEP,
    ORIGIN,
    PARTS,
    RECORD,
    Damaged,
    Record,
    by_step,
    folder_name,
    is_permanent,
)
from longcarry.launch.runtime.ranks import Ranks

type Files = dict[str, dict[str, Tensor]]  # the tensors of each file, by its path in the checkpoint

SECONDS_TO_FINISH_AFTER_A_CRASH = 15


class Listener(Protocol):
    """Is told on the first rank, from the saver's thread, what has become of a checkpoint."""

    def saved(self, step: int) -> None: ...

    def proved_sound(self, step: int) -> None: ...


class Saver:
    """Every rank writes its files into a hidden folder. When all have reported, the first rank renames it.

    The ranks report through the job's key-value store, because collectives from the saver's thread and from the
    training thread could start in a different order on each rank.
    """

    def __init__(self, folder: Path, config: CheckpointConfig, ranks: Ranks, listener: Listener) -> None:
        self.folder = folder
        self.config = config
        self.ranks = ranks
        self._listener = listener
        self._thread = ThreadPoolExecutor(1, "saver")
        self._given_up = threading.Event()
        self._writing: Future[None] = self._thread.submit(lambda: None)
        self._saved_at = time.monotonic()
        self._is_pruned = False  # a job that was stopped leaves the pruning to the next job
        if ranks.is_first:
            for leftover in folder.glob(".*-step-*"):
                shutil.rmtree(leftover)
        self._job = ranks.on_rank_zero(uuid.uuid4)  # keeps the reports apart, as a launcher's store can outlive a job

    def is_overdue(self) -> bool:
        """Whether `checkpoint.minutes` have passed since the last save. If that save has failed, raise its error."""
        if self._writing.done():
            self.wait()
        if self.config.minutes is None:
            return False
        return time.monotonic() - self._saved_at >= 60 * self.config.minutes

    def save(self, record: Record, files: Files) -> None:
        """Start writing. Call `wait` before making `files`, or the host's memory must hold two checkpoints."""
        self._writing = self._thread.submit(self._write, record, files)
        self._saved_at = time.monotonic()
        self._is_pruned = False

    def prune(self) -> None:
        """Delete older checkpoints, once the last save is whole. Call it when that one's weights have proved sound."""
        if self.ranks.is_first and not self._is_pruned:
            self._writing = self._thread.submit(self._prune, self._writing)
        self._is_pruned = True

    def wait(self) -> None:
        """Return once the last save, and any pruning, is over."""
        try:
            self._writing.result()
        except OSError as error:
            raise UserError(
                f"cannot write a checkpoint in {self.folder}: {error.strerror}. The earlier ones are whole; "
                "mend that, and run the same command again"
            ) from None

    def close(self) -> None:
        wait([self._writing], SECONDS_TO_FINISH_AFTER_A_CRASH)
        self._given_up.set()

    def _write(self, record: Record, files: Files) -> None:
        partial = self.folder / f".partial-{folder_name(record.step)}"
        for part in PARTS:
            (partial / part).mkdir(parents=True, exist_ok=True)
        checksums = {}
        while files:
            if self._given_up.is_set():
                return
            file, tensors = files.popitem()  # which frees each file's tensors as soon as they are written
            data = safetensors.torch.save(tensors)
            write_durably(partial / file, data)
            checksums[file] = zlib.crc32(data)
            self.ranks.beat()
        for part in PARTS:
            fsync(partial / part)

        reports = [f"{self._job}/{record.step}/{rank}" for rank in range(self.ranks.size)]
        self.ranks.store.set(reports[self.ranks.rank], json.dumps(checksums))
        if self.ranks.is_first and self._wait_for(reports):
            self._publish(partial, record.model_copy(update={"crc32": self._collect_checksums(reports)}))

    def _wait_for(self, reports: list[str]) -> bool:
        """Returns False if the job ends before every rank has reported."""
        while not self.ranks.store.check(reports):
            if self._given_up.wait(0.02):
                return False
        return True

    def _collect_checksums(self, reports: list[str]) -> dict[str, int]:
        checksums: dict[str, int] = {}
        for report in reports:
            checksums |= json.loads(self.ranks.store.get(report))
            self.ranks.store.delete_key(report)
        return dict(sorted(checksums.items()))

    def _publish(self, partial: Path, record: Record) -> None:
        write_durably(partial / RECORD, record.to_bytes())
        fsync(partial)
        partial.rename(self.folder / folder_name(record.step))
        fsync(self.folder)
        self._listener.saved(record.step)

    def _prune(self, last_save: Future[None]) -> None:
        last_save.result()  # a save that failed deletes nothing
        shutil.rmtree(self.folder.parent / ORIGIN, ignore_errors=True)
        saved = by_step(self.folder)
        for path in list(saved.values())[: -self.config.keep]:
            with suppress(Damaged):  # a damaged one stays, as it may have been a milestone
                if not is_permanent(path, self.config):
                    _delete_unless_in_use(path)
        if saved:
            self._listener.proved_sound(max(saved))


def keep_for_good(checkpoint: Path, reason: str) -> None:
    """Protect a checkpoint from pruning."""
    write_durably(checkpoint / KEEP, f"{reason}\n".encode())
    fsync(checkpoint)


def _delete_unless_in_use(checkpoint: Path) -> None:
    """A checkpoint that another command is reading stays until the next save."""
    old = checkpoint.with_name(f".old-{checkpoint.name}")
    with (checkpoint / RECORD).open("r+b") as file:
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        checkpoint.rename(old)  # so that a half-deleted checkpoint is never taken for one
    shutil.rmtree(old, ignore_errors=True)  # NFS holds on to an open file; the next start removes what is left
