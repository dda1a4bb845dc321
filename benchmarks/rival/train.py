"""Whole steps of the rival, under our DeepSpeed settings, at the attention and micro-batch size that suit it best."""

import gc
import time
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple

import deepspeed
import torch

from benchmarks.rival import softmax
from benchmarks.rival.compilers import prepare
from benchmarks.rival.fp8 import use_fp8
from benchmarks.rival.model import Rival
from benchmarks.rival.qwen2 import adamw
from benchmarks.speed.job import Job, explain
from benchmarks.speed.measure import wall_seconds
from benchmarks.speed.table import Row
from benchmarks.speed.workload import Workload
from longcarry.data.loader.batches import MicroBatch
from longcarry.launch.engine.process_group import join
from longcarry.launch.engine.settings import deepspeed_config
from longcarry.launch.optim.schedule import schedules_of
from longcarry.launch.runtime.allocator import peak_memory
from longcarry.launch.runtime.watchdog import Watchdog
from longcarry.model.weights import first_weights


class Setting(NamedTuple):
    attention: softmax.Attention
    rows: int

    def __str__(self) -> str:
        return f"{self.attention.name}, micro-batch {self.rows}"


class Trainer:
    def __init__(self, job: Job, work: Workload, steps: int, fp8: bool) -> None:
        """`steps` is the number of steps that will follow the tuning, which leaves time for them."""
        self.job = job
        self.work = work
        self._steps = steps
        self._fp8 = fp8
        config = work.config
        model = Rival(config.model, first_weights(config.model, config.seed), job.device)
        if fp8:
            use_fp8(model)
        self.optimizer = adamw(model, config.optimizer, 0.0)
        settings = deepspeed_config(config, 1)
        self.engine, *_ = deepspeed.initialize(model=model, optimizer=self.optimizer, config=settings)
        self.tried: dict[Setting, Row] = {}
        self.cut_short = False
        self._last_trial_seconds = 0.0

    @property
    def side(self) -> str:
        return "rival in fp8" if self._fp8 else "rival"

    def _passes(self, micros: list[MicroBatch], attention: softmax.Attention) -> torch.Tensor:
        losses = []
        for micro in micros:
            loss = self.engine(micro, attention) / self.work.config.data.tokens_per_step
            self.engine.backward(loss, scale_wrt_gas=False)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _update(self, lr: float) -> float:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.engine.step()
        return float(self.engine.get_global_grad_norm())

    def _warm(self, setting: Setting) -> list[MicroBatch]:
        """Compile, and clear what an earlier trial left. Updates at a rate of 0 leave the weights as they were."""
        gc.collect()
        torch.cuda.empty_cache()
        micros = next(self.work.steps(setting.rows))
        self._passes(micros[:1], setting.attention)
        self._update(0.0)
        if self.job.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        return micros

    @property
    def best(self) -> Setting | None:
        rates = {setting: row.tokens / row.seconds for setting, row in self.tried.items() if row.seconds}
        return max(rates, key=rates.__getitem__, default=None)

    def _has_time(self) -> bool:
        """Whether the deadline leaves time for another trial, and for the steps after it."""
        if self.best is None:
            return True
        row = self.tried[self.best]
        step_seconds = self._steps * self.work.config.data.tokens_per_step * row.seconds / row.tokens
        return time.monotonic() + self._last_trial_seconds + 1.2 * step_seconds < self.job.deadline

    def _try(self, setting: Setting) -> Iterator[Row]:
        """Time a few micro-batches."""
        data = self.work.config.data
        if setting in self.tried or not setting.rows or data.lanes % setting.rows:
            return
        if not self._has_time():
            self.cut_short = True
            return
        row = Row(f"tuning the {self.side} of {self.work.recipe}", str(setting))
        began = time.monotonic()
        try:
            timed = list(islice(cycle(self._warm(setting)), 1 if self.job.toy else 4))
            # Only a part that just tunes reports its start-up. A part with steps often finds the caches filled by it.
            if self.best is None and not self._steps:
                yield Row(f"start of {self.work.recipe}", "rival", time.time() - self.job.launched, is_peer=True)
            seconds = wall_seconds(partial(self._passes, timed, setting.attention), self.job.device) / len(timed)
            memory = peak_memory(torch.device(self.job.device))
            row = row._replace(seconds=seconds, memory=memory, tokens=setting.rows * data.chunk)
        except torch.OutOfMemoryError:
            row = row._replace(note="does not fit")
        except Exception as failure:
            row = row._replace(failure=explain(failure))
        self._last_trial_seconds = time.monotonic() - began
        self.tried[setting] = row
        yield row

    def _has_room_to_double(self, setting: Setting) -> bool:
        """A trial costs a compilation, so one that cannot fit is not begun."""
        if self.job.device != "cuda":
            return True
        needed = 2 * self.tried[setting].memory - torch.cuda.memory_allocated()
        return needed < 1.1 * torch.cuda.get_device_properties(0).total_memory

    def tune(self) -> Iterator[Row]:
        """Choose the attention at the recipe's micro-batch size, then double or halve that size while it is faster."""
        config = self.work.config
        rows = config.train.first_micro_batch
        while rows and self.best is None:
            for attention in softmax.choices(self.job.device, config.model.softcap):
                yield from self._try(Setting(attention, rows))
            rows //= 2
        before = None
        while self.best != before:
            before = self.best
            if self._has_room_to_double(before):
                yield from self._try(before._replace(rows=2 * before.rows))
            if self.best == before:
                yield from self._try(before._replace(rows=before.rows // 2))

    def steps(self, setting: Setting) -> Iterator[Row]:
        """Yield a row after each step, so that there is a result even if the deadline comes first."""
        config = self.work.config
        seconds = []
        values = []
        self._warm(setting)
        stream = self.work.steps(setting.rows)

        def step(number: int) -> None:
            loss = self._passes(next(stream), setting.attention)
            norm = self._update(schedules_of(config)["memory"].rate(number))
            values.append([loss.item(), norm])

        for number in range(1, config.train.steps + 1):
            seconds.append(wall_seconds(partial(step, number), self.job.device))
            row = self.work.row(self.side, seconds, peak_memory(torch.device(self.job.device)), values[0])
            remedy = "run this part again" if self._fp8 else f"run tune-{self.work.recipe} first"
            tuning = f"; ITS TUNING WAS CUT SHORT: {remedy}" if self.cut_short else ""
            # Every row is compared with the rival in bf16, whichever parts have run.
            yield row._replace(is_peer=not self._fp8, note=f"{setting}{tuning}")


def _run(job: Job, recipe: str, with_steps: bool, fp8: bool = False) -> Iterator[Row]:
    prepare(job)
    work = Workload.of(job, recipe, "train.zero=1")
    with join(Watchdog(0, work.config.train.hang_minutes)):
        trainer = Trainer(job, work, work.config.train.steps if with_steps else 0, fp8)
        yield from trainer.tune()
        if trainer.best is None:
            raise RuntimeError("the rival ran at no setting")
        if with_steps:
            yield from trainer.steps(trainer.best)


def tune(job: Job, recipe: str) -> Iterator[Row]:
    """Compiling every setting can take most of a part's time. With the caches full, `train` repeats this quickly."""
    return _run(job, recipe, with_steps=False)


def train(job: Job, recipe: str) -> Iterator[Row]:
    return _run(job, recipe, with_steps=True)


def train_in_fp8(job: Job, recipe: str) -> Iterator[Row]:
    return _run(job, recipe, with_steps=True, fp8=True)
