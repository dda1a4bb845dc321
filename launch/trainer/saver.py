"""Writes checkpoints in the background. Each is complete or absent."""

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

from longcarry.configs.errors import UserError
from longcarry.configs.schema import CheckpointConfig
from longcarry.launch.trainer.checkpoint_format import (
    PARTS,
    RECORD,
    Damaged,
    Record,
    by_step,
    folder_name,
    read_checkpoint,
)
from longcarry.launch.trainer.files import sync_folder, write_durably
from longcarry.launch.trainer.progress import Files
from longcarry.launch.trainer.ranks import Ranks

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
        if ranks.is_first:
            for leftover in folder.glob(".*-step-*"):
                shutil.rmtree(leftover)
        self._job = ranks.first_says(uuid.uuid4)  # a launcher's store can outlive a job

    def is_overdue(self) -> bool:
        """Also raises what the last save has met with."""
        if self._writing.done():
            self.wait()
        return self.config.minutes is not None and time.monotonic() - self._saved_at >= 60 * self.config.minutes

    def save(self, record: Record, files: Files) -> None:
        """Call `wait` before making `files`, or two copies of them fill the host's memory."""
        self._writing, self._saved_at = self._thread.submit(self._write, record, files), time.monotonic()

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
            self.ranks.watch.beat()
        for part in PARTS:
            sync_folder(partial / part)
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
        sync_folder(partial)
        partial.rename(self.folder / folder_name(record.step))
        sync_folder(self.folder)
        for step, path in list(by_step(self.folder).items())[: -self.config.keep]:
            with suppress(Damaged):  # it may have been a milestone
                if not (self.config.is_milestone(step) or read_checkpoint(path).record.milestone):
                    shutil.rmtree(path.rename(path.with_name(f".old-{path.name}")))  # so no part of it looks whole
