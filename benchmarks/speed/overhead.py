"""The share of a CPU step that is data, logging and trainer. Two runs differ by more, so it is clocked within one."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from deepspeed import DeepSpeedEngine

from benchmarks.speed import steps
from benchmarks.speed.job import Job
from benchmarks.speed.table import Row
from longcarry.data.loader import batches
from longcarry.launch.optim.optimizer import Optimizer
from longcarry.launch.trainer import loop
from longcarry.model.decoder import Decoder

Function = Callable[..., Any]


class Clock:
    """Charges each moment to the innermost call that it has wrapped."""

    def __init__(self) -> None:
        self.seconds, self._open, self._since = {"work": 0.0, "overhead": 0.0}, ["overhead"], time.perf_counter()
        self.at_steps: list[dict[str, float]] = []
        self._packing = 0.0

    def _charge(self) -> None:
        now = time.perf_counter()
        self.seconds[self._open[-1]] += now - self._since
        self._since = now

    def call(self, account: str, function: Function, *arguments: Any, **options: Any) -> Any:
        self._charge()
        self._open.append(account)
        result = function(*arguments, **options)
        self._charge()
        self._open.pop()
        return result

    def step(self, function: Function, *arguments: Any) -> Any:
        self._charge()
        self.at_steps.append(self.seconds | {"packing": self._packing})
        return function(*arguments)

    def pack(self, function: Function, *arguments: Any) -> Any:
        """In the reader's thread, which takes its processor time from the step."""
        began, result = time.thread_time(), function(*arguments)
        self._packing += time.thread_time() - began
        return result


def _wrapped(owner: object, name: str, through: Function, *first: str) -> Any:
    function = getattr(owner, name)
    return patch.object(owner, name, wraps(function)(lambda *a, **options: through(*first, function, *a, **options)))


def train(job: Job, recipe: str) -> Iterator[Row]:
    clock = Clock()
    with ExitStack() as stack:
        for owner, name in ((Decoder, "forward"), (torch.autograd, "backward"), (Optimizer, "step")):
            stack.enter_context(_wrapped(owner, name, clock.call, "work"))
        stack.enter_context(_wrapped(DeepSpeedEngine, "allreduce_gradients", clock.call, "overhead"))
        stack.enter_context(_wrapped(loop, "take_step", clock.step))
        stack.enter_context(_wrapped(batches, "pack", clock.pack))
        yield from steps.train(job, recipe)
    first, *_, last = clock.at_steps  # whole turns of the loop lie between them
    work, overhead, packing = ((last[name] - first[name]) / (len(clock.at_steps) - 1) for name in first)
    note = f"{(overhead + packing) / (work + overhead):.1%} of the step"
    yield Row(f"overhead of {recipe}", "data, logging and trainer", overhead + packing, note=note)
