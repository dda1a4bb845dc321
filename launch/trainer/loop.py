"""The training loop: take chunks, carry state, step, log, save."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from torch.profiler import profile

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.loader.batches import batches
from longcarry.data.loader.layout import Layout
from longcarry.data.loader.mixture import Mixture
from longcarry.launch.checkpoint.divergence import Streak, diverged, last_sound_checkpoint
from longcarry.launch.checkpoint.format import Record, folder_name
from longcarry.launch.checkpoint.saver import Saver, keep_for_good
from longcarry.launch.checkpoint.stream import stream_of
from longcarry.launch.engine.engine import Engine
from longcarry.launch.monitoring.monitor import Monitor, Timing
from longcarry.launch.monitoring.pass_timer import PassTimer
from longcarry.launch.optim.schedule import Schedules
from longcarry.launch.runtime.reports import report
from longcarry.launch.runtime.watchdog import PLANNED
from longcarry.launch.trainer.cuda_graph import fastest_passes
from longcarry.launch.trainer.snapshot import rehearse_a_save, snapshot
from longcarry.launch.trainer.state import TrainState
from longcarry.launch.trainer.step import take_step

STOP_FILE = "STOP"


@dataclass
class Trainer:
    """Trains one stage of a run."""

    engine: Engine
    layout: Layout
    mixture: Mixture
    schedules: Schedules
    train_state: TrainState
    streak: Streak
    saver: Saver
    monitor: Monitor

    def train_until(self, last_step: int) -> int:
        """Returns the signal that stopped training, or 0 if nothing did."""
        config = self.config
        train_state = self.train_state
        loader = batches(self.mixture, config.data, config.seed, self.layout, train_state.cursors, train_state.step)
        timer = PassTimer(self.engine.ranks.device)
        passes = timer.timed(fastest_passes(self.engine, len(self.layout.groups)))
        first_step = train_state.step + 1
        while True:
            # Take the next chunks of every lane.
            began = time.perf_counter()
            batch = next(loader)
            data_wait = time.perf_counter() - began

            # Run forward and backward over them, carrying each lane's state along, and update the weights.
            with self._profiler(train_state.step + 1):
                values = take_step(self.engine, self.layout, batch, self.schedules, train_state, passes)
            timing = Timing(step=time.perf_counter() - began, data_wait=data_wait, passes=timer.take_seconds())
            is_last = train_state.step == last_step

            # Log, and evaluate when that is due.
            self.monitor.log(train_state.step, train_state.cursors, values, timing, is_last)
            self._watch_for_divergence(values)

            # Save when that is due, and always before stopping.
            stop, is_save_due = self._agree_on_stop_and_save()
            if stop or is_last or is_save_due:
                self._save()
            elif train_state.step == first_step:  # no earlier, since recording a CUDA graph frees pinned memory
                rehearse_a_save(self.engine)
            if stop or is_last:
                self._finish(stop)
                return stop

    @property
    def config(self) -> Config:
        return self.engine.config

    @property
    def _stop_file(self) -> Path:
        return self.config.run_folder / STOP_FILE

    def _profiler(self, step: int) -> AbstractContextManager[object]:
        if not (self.engine.ranks.is_first and step in self.config.train.profile):
            return nullcontext()
        path = self.config.run_folder / f"profile-{folder_name(step)}.json.gz"
        return profile(
            record_shapes=True,
            acc_events=True,  # or torch 2.11 warns about a profiler schedule, though there is none
            on_trace_ready=lambda trace: trace.export_chrome_trace(str(path)),
        )

    def _watch_for_divergence(self, values: Mapping[str, float]) -> None:
        """Give up after too many skipped steps. A good step shows that the last checkpoint can replace older ones."""
        self.streak.count(values)
        if self.streak.skipped > self.config.train.max_skipped_steps:
            self._give_up()
        if not self.streak.skipped:
            self.saver.prune()

    def _agree_on_stop_and_save(self) -> tuple[int, bool]:
        """Returns the signal to stop on, or 0, and whether to save. One rank's signal or clock decides for all."""
        ranks = self.engine.ranks
        request = ranks.watchdog.stop
        if not request and ranks.is_first and self._stop_file.exists():
            request = PLANNED
        stop, is_overdue = ranks.all_reduce_max([request, self.saver.is_overdue()]).tolist()
        step = self.train_state.step
        checkpoints = self.config.checkpoint
        is_scheduled = step % checkpoints.every == 0 or checkpoints.is_milestone(step)
        return int(stop), is_scheduled or bool(is_overdue)

    def _save(self) -> None:
        config = self.config
        train_state = self.train_state
        self.monitor.flush()
        if self.engine.ranks.is_first:
            report("saving")
        record = Record(
            step=train_state.step,
            optimizer=config.optimizer.name,
            updates=self.engine.updates,
            tokens=train_state.tokens,
            recent_losses=train_state.recent_losses,
            milestone=config.checkpoint.is_milestone(train_state.step),
            branched_from=train_state.branched_from,
            model=config.model,
            tokenizer=self.mixture.tokenizer,
            stream=stream_of(config, self.mixture),
            schedules=self.schedules,
            non_finite_steps=self.streak.non_finite,
        )
        self.saver.wait()
        self.saver.save(record, snapshot(self.engine, self.layout, train_state))

    def _finish(self, stop: int) -> None:
        is_run_over = self.train_state.step == self.config.train.steps
        if is_run_over and not self.streak.non_finite:
            self.saver.prune()  # no later step will come to show that the last weights are sound
        self.saver.wait()
        if stop or is_run_over:
            self.engine.ranks.on_rank_zero(lambda: self._stop_file.unlink(missing_ok=True))
        if is_run_over and self.streak.non_finite:
            self._give_up()

    def _give_up(self) -> NoReturn:
        self.saver.wait()
        raise self.engine.ranks.on_rank_zero(self._keep_last_sound_checkpoint)

    def _keep_last_sound_checkpoint(self) -> UserError:
        """Protect it from pruning. Returns the error that tells the user how to go on from it."""
        step = self.train_state.step
        sound = last_sound_checkpoint(self.saver.folder, step, self.streak.skipped)
        if sound:
            keep_for_good(sound, "This is the last checkpoint before a streak of skipped steps.")
        return diverged(self.saver.folder, step, self.streak.skipped)
