"""Where a step's measurements go: metrics.jsonl, TensorBoard and the progress line."""

import json
import math
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from longcarry.configs.files import write_atomically
from longcarry.configs.load import METRICS
from longcarry.launch.runtime.console import say

SUPERSEDED = "metrics.superseded.jsonl"
SECONDS_BETWEEN_LINES = 10
SPEED = ("tokens_per_s", "mfu", "peak_memory_gib", "data_wait_s")


class Metrics:
    """For the first rank. `resumed` is the step that the job goes on from."""

    def __init__(self, run_dir: Path, resumed: int, steps: int) -> None:
        self._file = (run_dir / METRICS).open("a", encoding="utf-8")
        self._board = SummaryWriter(str(run_dir / "tensorboard"), purge_step=resumed + 1, flush_secs=20, max_queue=1000)
        self._bar = None
        if sys.stdout.isatty():
            shape = "step {n}/{total} {bar} {desc}"
            self._bar = tqdm(total=steps, initial=resumed, file=sys.stdout, bar_format=shape, dynamic_ncols=True)
        self._steps, self._printed_at = steps, -math.inf
        self._first: tuple[int, float] | None = None

    def log(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        self._file.write(json.dumps({"step": step} | {name: finite.get(name) for name in values}) + "\n")
        self._file.flush()
        for name, value in finite.items():
            self._board.add_scalar(_tag(name), value, step)
        self._show(step, values)

    def picture(self, step: int, tag: str, figure: Any) -> None:
        self._board.add_figure(tag, figure, step, close=False)

    def text(self, step: int, tag: str, text: str) -> None:
        self._board.add_text(tag, "\n".join(f"    {line}" for line in text.splitlines()), step)  # so it is no Markdown

    def tell(self, lines: Sequence[str]) -> None:
        with tqdm.external_write_mode():
            for line in lines:
                say(line)

    def flush(self) -> None:
        """Before a checkpoint, so that no crash leaves a gap below it."""
        os.fsync(self._file.fileno())
        self._board.flush()

    def close(self) -> None:
        self._file.close()
        self._board.close()
        if self._bar is not None:
            self._bar.close()

    def _show(self, step: int, values: Mapping[str, float]) -> None:
        now = time.monotonic()
        line = f"loss {values['loss']:.4f}  {values['tokens_per_s']:,.0f} tokens/s"
        if "mfu" in values:
            line += f"  MFU {values['mfu']:.1%}"
        if self._first is None:
            self._first = step, now  # the first step warms up, so the pace is taken from its end
        else:
            pace = (now - self._first[1]) / (step - self._first[0])
            line += f"  {timedelta(seconds=round(pace * (self._steps - step)))} left"
        notes = f"  held-out loss {values['val_loss']:.4f}" if "val_loss" in values else ""
        for name in (name for name in values if name.startswith("val/recall/")):
            notes += f"  recall at {name.rpartition('/')[2]}: {values[name]:.0%}"
        if values["skipped"]:
            notes += "  SKIPPED: a loss spike, or a gradient that is not finite"
        if self._bar is not None:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update()
        due = self._bar is None and (now - self._printed_at >= SECONDS_BETWEEN_LINES or step == self._steps)
        if notes or due:
            self.tell([f"step {step}/{self._steps}  {line}{notes}"])
            self._printed_at = now


def supersede_after(run_dir: Path, step: int) -> None:
    """Move the lines of later steps, which are about to be taken again, and any stray ones, to a file of their own."""
    path = run_dir / METRICS
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    later = [line for line in lines if step < _step_of(line) and line.endswith(b"\n")]  # a crash may have cut the last
    if later:
        aside = run_dir / SUPERSEDED
        earlier = aside.read_bytes() if aside.exists() else b""
        write_atomically(aside, earlier + b"".join(later))
    write_atomically(path, b"".join(line for line in lines if _step_of(line) <= step))


def _step_of(line: bytes) -> float:
    """Infinite for a line that a crash has cut short, or that another program wrote."""
    return int(found[1]) if (found := re.fullmatch(rb'{"step": (\d+),.*}\r?\n', line)) else math.inf


def _tag(name: str) -> str:
    """TensorBoard makes a section of what comes before the first slash."""
    if "/" in name:
        part, quantity, which = name.split("/", 2)
        return f"{part}_{quantity}/{f'layer_{int(which):02d}' if part in ('dsrn', 'moda') else which}"
    return f"speed/{name}" if name in SPEED else f"train/{name}"
