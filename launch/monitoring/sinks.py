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
SPEED = ("tokens_per_s", "mfu", "peak_memory_gib", "data_wait_s", "median_work_s", "slowest_work_s", "slowest_rank")


class Metrics:
    """Only the first rank writes metrics. `resumed` is the last step that was taken before this job."""

    def __init__(self, run_dir: Path, resumed: int, steps: int) -> None:
        self._file = (run_dir / METRICS).open("a", encoding="utf-8")
        self._board = SummaryWriter(str(run_dir / "tensorboard"), purge_step=resumed + 1, flush_secs=20, max_queue=1000)
        self._bar = None
        if sys.stdout.isatty():
            shape = "step {n}/{total} {bar} {desc}"
            self._bar = tqdm(total=steps, initial=resumed, file=sys.stdout, bar_format=shape, dynamic_ncols=True)
        self._steps = steps
        self._printed_at = -math.inf
        self._first: tuple[int, float] | None = None  # this job's first step, and the time at which it ended

    def log(self, step: int, values: Mapping[str, float]) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        line = {"step": step} | {name: finite.get(name) for name in values}  # JSON has no NaN, so that becomes null
        self._file.write(json.dumps(line) + "\n")
        self._file.flush()
        for name, value in finite.items():
            self._board.add_scalar(_tag(name), value, step)
        self._show(step, values)

    def picture(self, step: int, tag: str, figure: Any) -> None:
        self._board.add_figure(tag, figure, step, close=False)

    def text(self, step: int, tag: str, text: str) -> None:
        indented = "\n".join(f"    {line}" for line in text.splitlines())  # or TensorBoard would read it as Markdown
        self._board.add_text(tag, indented, step)

    def tell(self, lines: Sequence[str]) -> None:
        """Print lines without garbling the progress bar."""
        with tqdm.external_write_mode():
            for line in lines:
                say(line)

    def flush(self) -> None:
        """Call it before saving a checkpoint, so that no crash loses the metrics of the steps up to that checkpoint."""
        os.fsync(self._file.fileno())
        self._board.flush()

    def close(self) -> None:
        self._file.close()
        self._board.close()
        if self._bar is not None:
            self._bar.close()

    def _show(self, step: int, values: Mapping[str, float]) -> None:
        """Update the progress bar. Without a terminal, print a line now and then."""
        now = time.monotonic()
        line = f"loss {values['loss']:.4f}  {values['tokens_per_s']:,.0f} tokens/s"
        if "mfu" in values:
            line += f"  MFU {values['mfu']:.1%}"
        if self._first is None:
            self._first = (step, now)  # the first step is slow, so the pace is measured from its end
        else:
            first_step, first_time = self._first
            pace = (now - first_time) / (step - first_step)
            line += f"  {timedelta(seconds=round(pace * (self._steps - step)))} left"

        is_due = False
        if self._bar is None:
            is_due = now - self._printed_at >= SECONDS_BETWEEN_LINES or step == self._steps
        else:
            self._bar.set_description_str(line, refresh=False)
            self._bar.update()
        notes = _notes(values)
        if notes or is_due:
            self.tell([f"step {step}/{self._steps}  {line}{notes}"])
            self._printed_at = now


def _notes(values: Mapping[str, float]) -> str:
    """What makes a step worth a line of its own: an evaluation, or a skipped update."""
    notes = ""
    if "val_loss" in values:
        notes += f"  held-out loss {values['val_loss']:.4f}"
    for name, value in values.items():
        if name.startswith("val/recall/"):
            notes += f"  recall at {name.removeprefix('val/recall/')}: {value:.0%}"
    if values["skipped"]:
        notes += "  SKIPPED: a loss spike, or a gradient that is not finite"
    return notes


def supersede_after(run_dir: Path, step: int) -> None:
    """Move the lines of later steps, which are about to be taken again, and any stray ones, to a file of their own."""
    path = run_dir / METRICS
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    # A crash may have cut the last line short. Such a line is dropped.
    later = [line for line in lines if step < _step_of(line) and line.endswith(b"\n")]
    if later:
        aside = run_dir / SUPERSEDED
        earlier = aside.read_bytes() if aside.exists() else b""
        write_atomically(aside, earlier + b"".join(later))
    write_atomically(path, b"".join(line for line in lines if _step_of(line) <= step))


def _step_of(line: bytes) -> float:
    """A line that a crash has cut short, or that another program wrote, counts as later than every step."""
    found = re.fullmatch(rb'{"step": (\d+),.*}\r?\n', line)
    return int(found[1]) if found else math.inf


def _tag(name: str) -> str:
    """A metric's name in TensorBoard, which makes a section of what comes before the first slash."""
    if "/" not in name:
        return f"speed/{name}" if name in SPEED else f"train/{name}"
    if name.count("/") == 1:
        return name
    part, quantity, which = name.split("/", 2)
    if part not in ("data", "val") and which.isdecimal():  # then `part` is a memory's name, and `which` is a layer
        which = f"layer_{int(which):02d}"
    return f"{part}_{quantity}/{which}"
