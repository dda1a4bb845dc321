"""The training loop: take chunks, carry state, step, log, save."""

import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from torch.profiler import profile

from longcarry.configs.errors import UserError
from longcarry.data.loader.batches import batches
from longcarry.data.loader.layout import Layout
from longcarry.data.loader.mixture import Mixture
from longcarry.launch.checkpoint.divergence import Streak, diverged, last_sound_checkpoint
from longcarry.launch.checkpoint.format import Record, folder_name
from longcarry.launch.checkpoint.saver import Saver, keep_for_good
from longcarry.launch.checkpoint.stream import stream_of
from longcarry.launch.engine.engine import Engine
from longcarry.launch.monitoring.monitor import Monitor
from longcarry.launch.optim.schedule import Schedules
from longcarry.launch.runtime.watchdog import PLANNED
from longcarry.launch.trainer.cuda_graph import fastest_passes
from longcarry.launch.trainer.state import TrainState, snapshot
from longcarry.launch.trainer.step import take_step

STOP_FILE = "STOP"


@dataclass
class Run:
    engine: Engine
    layout: Layout
    mixture: Mixture
    schedules: Schedules
    progress: TrainState
    streak: Streak
    saver: Saver
    monitor: Monitor

    @property
    def folder(self) -> Path:
        return self.engine.config.run_folder

    def loop(self) -> int:
        """To the end of the run, or of its frozen steps. Returns the signal that stopped it, or 0."""
        engine, config, progress = self.engine, self.engine.config, self.progress
        stream = batches(self.mixture, config.data, config.seed, self.layout, progress.cursors, progress.step)
        end = min(config.train.frozen_steps, config.train.steps) if engine.frozen else config.train.steps
        passes = fastest_passes(engine)
        while True:
            began = time.perf_counter()
            batch = next(stream)
            waited = time.perf_counter() - began
            with self._profiled(progress.step + 1):
                values = take_step(engine, self.layout, batch, self.schedules, progress, passes)
            step, last = progress.step, progress.step == end
            self.monitor.log(engine, progress, values, time.perf_counter() - began, waited, last)

            self.streak.count(values)
            if self.streak.skipped > config.train.max_skipped_steps:
                self._give_up()
            if not self.streak.skipped:
                self.saver.prune()

            stop, overdue = map(
                int, engine.ranks.all_reduce_max([self._stop_request(), self.saver.is_overdue()]).tolist()
            )
            if stop or last or overdue or step % config.checkpoint.every == 0 or config.checkpoint.is_milestone(step):
                self._save()
            if stop or last:
                self._wind_up(stop)
                return stop

    def _wind_up(self, stop: int) -> None:
        is_finished = self.progress.step == self.engine.config.train.steps
        if is_finished and not self.streak.non_finite:
            self.saver.prune()  # no step follows to prove the last weights
        self.saver.wait()
        if stop or is_finished:
            self.engine.ranks.on_rank_zero(lambda: (self.folder / STOP_FILE).unlink(missing_ok=True))
        if is_finished and self.streak.non_finite:
            self._give_up()

    def _give_up(self) -> NoReturn:
        def keep_the_way_back() -> UserError:
            place = self.saver.folder, self.progress.step, self.streak.skipped
            if sound := last_sound_checkpoint(*place):
                keep_for_good(sound, "This is the last checkpoint before a streak of skipped steps.")
            return diverged(*place)

        self.saver.wait()
        raise self.engine.ranks.on_rank_zero(keep_the_way_back)

    def _profiled(self, step: int) -> AbstractContextManager[object]:
        if not (self.engine.ranks.is_first and step in self.engine.config.train.profile):
            return nullcontext()
        path = self.folder / f"profile-{folder_name(step)}.json.gz"
        return profile(
            record_shapes=True,
            acc_events=True,  # or torch 2.11 warns about a schedule that there is not
            on_trace_ready=lambda trace: trace.export_chrome_trace(str(path)),
        )

    def _stop_request(self) -> int:
        ranks = self.engine.ranks
        return ranks.watchdog.stop or (PLANNED if ranks.is_first and (self.folder / STOP_FILE).exists() else 0)

    def _save(self) -> None:
        config, progress = self.engine.config, self.progress
        self.monitor.flush()
        record = Record(
            step=progress.step,
            optimizer=config.optimizer.name,
            updates=self.engine.updates,
            tokens=progress.tokens,
            recent_losses=progress.recent_losses,
            milestone=config.checkpoint.is_milestone(progress.step),
            branched_from=progress.branched_from,
            model=config.model,
            tokenizer=self.mixture.tokenizer,
            stream=stream_of(config, self.mixture),
            schedules=self.schedules,
            non_finite_steps=self.streak.non_finite,
        )
        self.saver.wait()
        self.saver.save(record, snapshot(self.engine, self.layout, progress))
