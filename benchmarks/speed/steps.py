"""Whole steps of `longcarry train`, by its own metrics."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.job import Job
from benchmarks.speed.table import Row
from benchmarks.speed.workload import Workload
from longcarry.launch.cli import main as longcarry


def _train(job: Job, work: Workload, side: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=job.scratch) as run_dir:
        longcarry(["train", work.recipe, f"run_dir={run_dir}", *work.overrides])
        lines = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
        ready = Path(run_dir, "config.yaml").stat().st_mtime  # It is written after the dry step, which compiles.
    seconds = [work.config.data.tokens_per_step / line["tokens_per_s"] for line in lines]
    first = [lines[0][name] or float("nan") for name in ("loss", "grad_norm")]
    keys = sum(line["attended_keys"] for line in lines) / len(lines)
    row = work.row(side, seconds, lines[-1]["peak_memory_gib"] * 2**30, first, keys)
    log = Path(job.scratch, "log").read_text(errors="replace")
    failure = "a portable kernel stood in for a faster one; see the log" if "NOT using" in log else ""
    rows = re.findall(r"passes of \[(\d+),", log)[-1]
    yield row._replace(note=f"{row.note}, micro-batch {rows}", failure=failure)
    yield Row(f"start of {work.recipe}", side, ready - job.launched)


def train(job: Job, recipe: str, *overrides: str) -> Iterator[Row]:
    return _train(job, Workload.of(job, recipe, *overrides), " ".join(["longcarry", *overrides]))


def train_on_mixed_lengths(job: Job, recipe: str) -> Iterator[Row]:
    return _train(job, Workload.of(job, recipe, mixed=True), "longcarry, mixed lengths")
