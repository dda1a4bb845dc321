"""The share of a CPU step that goes to data, logging and the trainer.

Two runs differ by more than this share, so it is clocked within one run, by wrapping the calls that do the real work.
"""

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
        self.seconds = {"work": 0.0, "overhead": 0.0}
        self.at_steps: list[dict[str, float]] = []  # The totals at the beginning of each step.
        self._open = ["overhead"]  # The accounts of the calls in progress, with the innermost last.
        self._since = time.perf_counter()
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
        """Packing runs on the reader's thread. Its CPU time counts, because the step could have used that time."""
        began = time.thread_time()
        result = function(*arguments)
        self._packing += time.thread_time() - began
        return result


def _wrapped(owner: object, name: str, through: Function, *first: str) -> Any:
    """A patch under which each call of `owner.name` goes through `through(*first, the original, *its arguments)`."""
    function = getattr(owner, name)

    @wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return through(*first, function, *arguments, **options)

    return patch.object(owner, name, wrapper)


def train(job: Job, recipe: str) -> Iterator[Row]:
    clock = Clock()
    with ExitStack() as stack:
        for owner, name in ((Decoder, "forward"), (torch.autograd, "backward"), (Optimizer, "step")):
            stack.enter_context(_wrapped(owner, name, clock.call, "work"))
        stack.enter_context(_wrapped(DeepSpeedEngine, "allreduce_gradients", clock.call, "overhead"))
        stack.enter_context(_wrapped(loop, "take_step", clock.step))
        stack.enter_context(_wrapped(batches, "pack", clock.pack))
        yield from steps.train(job, recipe)
    first, *_, last = clock.at_steps
    whole_steps = len(clock.at_steps) - 1
    work, overhead, packing = ((last[name] - first[name]) / whole_steps for name in ("work", "overhead", "packing"))
    note = f"{(overhead + packing) / (work + overhead):.1%} of the step"
    yield Row(f"overhead of {recipe}", "data, logging and trainer", overhead + packing, note=note)
