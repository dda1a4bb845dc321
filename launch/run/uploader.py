"""Uploads checkpoints to `checkpoint.url` in the background. Training never waits for it, and never fails with it."""

import json
import threading
import time
import uuid
from contextlib import suppress
from itertools import count

from torch.distributed import DistError

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.launch.checkpoint import remote, urls
from longcarry.launch.checkpoint.format import Damaged, by_step, folder_name, read_checkpoint, verify
from longcarry.launch.run.mirror import Mirror
from longcarry.launch.runtime.console import say
from longcarry.launch.runtime.ranks import Ranks

POLL_SECONDS = 0.25
SECONDS_BETWEEN_ATTEMPTS = 30
ATTEMPTS_AT_THE_END = 5
SECONDS_AT_A_STOP = 120  # well inside the ten minutes between SLURM's warning and its time limit


class _Closed(Exception):
    """The job is over."""


class Uploader:
    """The first rank's thread leads. For each checkpoint it posts an order, and every rank uploads its share.

    The files are read back from the run folder, so a slow upload holds no tensors. As in the `Saver`, the threads talk
    through the job's key-value store. They never tell the watchdog of progress, or they would hide a hang in training.
    Without a URL, it does nothing.
    """

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self._config = config
        self._ranks = ranks
        self._url = config.checkpoint.url
        self._folder = config.run_folder / "checkpoints"
        self._job = ranks.on_rank_zero(uuid.uuid4) if self._url else None
        self._closed = threading.Event()
        self._sent: dict[int, set[str]] = {}  # by step, the files from this rank, which a new attempt can skip
        # The rest is used only on the first rank.
        self._mirror: Mirror | None = None
        self._orders = count()
        self._wake = threading.Event()
        self._changes = 1  # counts the changes in the run folder, of which this job's start is the first
        self._changes_mirrored = 0
        self._failures = 0
        self._saved_step = 0
        self._sound_step = 0

    def start(self) -> None:
        """Call it once this start is in the run's history."""
        if self._url is None:
            return
        if self._ranks.is_first:
            self._mirror = Mirror(self._url, self._config, self._upload_on_all_ranks)
        threading.Thread(target=self._run, name="uploader", daemon=True).start()

    def saved(self, step: int) -> None:
        if self._mirror and self._mirror.newest_step < self._saved_step:
            say(f"WARNING: uploads are behind: step {step} is saved, and {self._what_is_there()}")
        self._saved_step = step
        self._note_change()

    def proved_sound(self, step: int) -> None:
        self._sound_step = step
        self._note_change()

    def finish(self, is_run_over: bool) -> None:
        """Wait for the uploads. All ranks must call it together.

        A job that was stopped waits only briefly, as the next one catches up. A run that is over has no next job, so
        it waits while files keep arriving, and fails if the URL stays behind.
        """
        if self._url is None:
            return
        over = f"{self._job}/over"
        if self._ranks.is_first:
            self._wait_for_mirror(is_run_over)
            self._ranks.store.set(over, "")
        while not self._ranks.store.check([over]):  # a collective could time out
            self._sleep()
        self.close()
        self._ranks.on_rank_zero(lambda: self._report(is_run_over))

    def close(self) -> None:
        self._closed.set()
        self._wake.set()

    def _note_change(self) -> None:
        self._changes += 1
        self._wake.set()

    def _is_behind(self) -> bool:
        return self._changes_mirrored < self._changes

    def _wait_for_mirror(self, is_run_over: bool) -> None:
        if self._is_behind():
            say(f"waiting for the upload to {self._url}")
            self._wake.set()
        patience = self._ranks.watchdog.hang_seconds if is_run_over else SECONDS_AT_A_STOP
        deadline = time.monotonic() + patience
        most_failures = self._failures + ATTEMPTS_AT_THE_END
        files = self._count_files(0)
        while self._is_behind() and self._failures < most_failures and time.monotonic() < deadline:
            self._sleep()
            before, files = files, self._count_files(0)
            if is_run_over and files > before:
                deadline = time.monotonic() + patience
                most_failures = self._failures + ATTEMPTS_AT_THE_END

    def _sleep(self) -> None:
        time.sleep(POLL_SECONDS)
        self._ranks.beat()

    def _count_files(self, more: int) -> int:
        """Add to the number of files that the job has uploaded, and return it."""
        return self._ranks.store.add(f"{self._job}/files", more)

    def _report(self, is_run_over: bool) -> None:
        assert self._mirror is not None
        last_step = max(by_step(self._folder))
        if not self._is_behind() and self._mirror.newest_step >= last_step:
            say(f"uploaded {remote.url_of(self._mirror.url, last_step)}")
            return
        problem = f"the upload is not complete: {self._folder} has step {last_step}, and {self._what_is_there()}"
        if is_run_over:
            raise UserError(f"the run is finished, but {problem}. Keep the folder; the same command uploads the rest")
        say(f"WARNING: {problem}. The next job uploads the rest")

    def _what_is_there(self) -> str:
        assert self._mirror is not None
        if self._mirror.newest_step:
            return f"the newest at {self._url} is step {self._mirror.newest_step}"
        return f"no checkpoint is known to be at {self._url}"

    def _run(self) -> None:
        with suppress(_Closed, DistError):  # the store is gone if the first rank is
            if self._mirror:
                self._lead(self._mirror)
            else:
                self._follow()

    def _lead(self, mirror: Mirror) -> None:
        while not self._closed.is_set():
            self._wake.clear()
            changes = self._changes
            try:
                if mirror.update(self._sound_step):
                    self._changes_mirrored = changes
                    self._wake.wait()
            except (UserError, OSError) as error:
                say(f"WARNING: the upload failed, and will be tried again: {error}")
                self._failures += 1
                self._wake.wait(SECONDS_BETWEEN_ATTEMPTS)

    def _follow(self) -> None:
        for number in count():
            order = f"{self._job}/{number}"
            self._wait_for([order])
            self._carry_out(order)

    def _upload_on_all_ranks(self, step: int) -> None:
        """Return or raise only when every rank has reported, so that no upload runs on into the next round."""
        store = self._ranks.store
        order = f"{self._job}/{next(self._orders)}"
        store.set(order, str(step))
        self._carry_out(order)
        keys = [f"{order}/{rank}" for rank in range(self._ranks.size)]
        self._wait_for(keys)
        reports = [json.loads(store.get(key)) for key in keys]
        for key in (order, *keys):
            store.delete_key(key)
        for report in reports:
            if "damaged" in report:
                raise Damaged(report["damaged"])
            if "failed" in report:
                raise UserError(report["failed"])

    def _carry_out(self, order: str) -> None:
        report = {}
        try:
            self._upload_share(int(self._ranks.store.get(order)))
        except Damaged as error:
            report["damaged"] = str(error.file)
        except (UserError, OSError) as error:
            report["failed"] = f"rank {self._ranks.rank}: {error}"
        self._ranks.store.set(f"{order}/{self._ranks.rank}", json.dumps(report))

    def _upload_share(self, step: int) -> None:
        assert self._url is not None
        checkpoint = read_checkpoint(self._folder / folder_name(step))
        url = remote.url_of(self._url, step)
        sent = self._sent.setdefault(step, set())
        if sent:
            sent &= remote.arrived(checkpoint, url)
        for file in checkpoint.share_of(self._ranks.rank, self._ranks.size):
            if self._closed.is_set():
                raise _Closed
            if file not in sent:
                verify(checkpoint, file)
                urls.upload(checkpoint.path / file, f"{url}/{file}")
                sent.add(file)
                self._count_files(1)

    def _wait_for(self, keys: list[str]) -> None:
        while not self._ranks.store.check(keys):
            if self._closed.wait(POLL_SECONDS):
                raise _Closed
