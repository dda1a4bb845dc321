"""Writes checkpoints in the background. Each is complete or absent."""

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

import safetensors.torch
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.configs.files import fsync, lock, write_durably
from longcarry.configs.schema import CheckpointConfig
from longcarry.launch.checkpoint.format import (
    KEEP,
    PARTS,
    RECORD,
    Damaged,
    Record,
    by_step,
    folder_name,
    read_checkpoint,
)
from longcarry.launch.runtime.ranks import Ranks

type Files = dict[str, dict[str, Tensor]]  # the tensors of each file, by its path in the checkpoint

SECONDS_TO_FINISH_AFTER_A_CRASH = 15


class Saver:
    """Every rank writes its files into a hidden folder. When all have reported, the first gives it its name.

    They report through the job's store, because a collective on this thread could cross one of training's.
    """

    def __init__(self, folder: Path, config: CheckpointConfig, ranks: Ranks) -> None:
        self.folder, self.config, self.ranks = folder, config, ranks
        self._thread, self._given_up = ThreadPoolExecutor(1, "saver"), threading.Event()
        self._writing: Future[None] = self._thread.submit(lambda: None)
        self._saved_at = time.monotonic()
        self._is_pruned = False  # a job that was stopped has left that to the next
        if ranks.is_first:
            for leftover in folder.glob(".*-step-*"):
                shutil.rmtree(leftover)
        self._job = ranks.on_rank_zero(uuid.uuid4)  # a launcher's store can outlive a job

    def is_overdue(self) -> bool:
        """Also raises what the last save has met with."""
        if self._writing.done():
            self.wait()
        return self.config.minutes is not None and time.monotonic() - self._saved_at >= 60 * self.config.minutes

    def save(self, record: Record, files: Files) -> None:
        """Call `wait` before making `files`, or two copies of them fill the host's memory."""
        self._writing = self._thread.submit(self._write, record, files)
        self._saved_at = time.monotonic()
        self._is_pruned = False

    def prune(self) -> None:
        """Delete older checkpoints, once the last save is whole. Call it when that one's weights have proved sound."""
        if self.ranks.is_first and not self._is_pruned:
            self._writing = self._thread.submit(self._prune, self._writing)
        self._is_pruned = True

    def wait(self) -> None:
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
        partial, crc32 = self.folder / f".partial-{folder_name(record.step)}", {}
        for part in PARTS:
            (partial / part).mkdir(parents=True, exist_ok=True)
        while files:
            if self._given_up.is_set():
                return
            file, tensors = files.popitem()
            write_durably(partial / file, data := safetensors.torch.save(tensors))
            crc32[file] = zlib.crc32(data)
            self.ranks.watchdog.beat()
        for part in PARTS:
            fsync(partial / part)
        reports = [f"{self._job}/{record.step}/{rank}" for rank in range(self.ranks.size)]
        self.ranks.store.set(reports[self.ranks.rank], json.dumps(crc32))
        if self.ranks.is_first:
            while not self.ranks.store.check(reports):
                if self._given_up.wait(0.02):
                    return
            for report in reports:
                crc32 |= json.loads(self.ranks.store.get(report))
                self.ranks.store.delete_key(report)
            self._publish(partial, record.model_copy(update={"crc32": dict(sorted(crc32.items()))}))

    def _publish(self, partial: Path, record: Record) -> None:
        write_durably(partial / RECORD, record.to_bytes())
        fsync(partial)
        partial.rename(self.folder / folder_name(record.step))
        fsync(self.folder)

    def _prune(self, last_save: Future[None]) -> None:
        last_save.result()  # a save that failed deletes nothing
        for step, path in list(by_step(self.folder).items())[: -self.config.keep]:
            with suppress(Damaged):  # it may have been a milestone
                is_milestone = self.config.is_milestone(step) or read_checkpoint(path).record.milestone
                if not (is_milestone or (path / KEEP).exists()):
                    _delete_unless_in_use(path)


def keep_for_good(checkpoint: Path, reason: str) -> None:
    write_durably(checkpoint / KEEP, f"{reason}\n".encode())
    fsync(checkpoint)


def _delete_unless_in_use(checkpoint: Path) -> None:
    """One that another command is reading stays until the next save."""
    old = checkpoint.with_name(f".old-{checkpoint.name}")
    with (checkpoint / RECORD).open("r+b") as file:
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        checkpoint.rename(old)  # so that no part of it looks whole
    shutil.rmtree(old, ignore_errors=True)  # NFS holds on to an open file; the next start removes what is left
