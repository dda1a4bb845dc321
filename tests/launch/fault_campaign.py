"""Train through faults at random moments, and demand the losses of the unbroken run, bit for bit."""

import contextlib
import itertools
import os
import random
import resource
import shutil
import signal
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.launch.ranks import (
    HANG_SECONDS,
    Running,
    board_points,
    column,
    metrics,
    start_training,
    steps_logged,
    train,
    wait_until,
)
from tests.runs import write_run

FAULTS = ("kill one", "kill all", "kill one in a save", "kill all in a save", "SIGTERM", "full disk", "truncated file")
CURVES = ("loss", "grad_norm", "lr", "tokens", "val_loss")


class Layout(NamedTuple):
    ranks: int  # two or more
    overrides: list[str]

    def __str__(self) -> str:
        return f"{self.ranks} ranks, {' '.join(self.overrides)}"


LAYOUTS = [
    Layout(2, ["train.context_parallel=2", "train.carry=exact", "train.precision=bf16", "optimizer.name=muon"]),
    Layout(4, ["train.zero=3", "train.hpz=2", "data.lanes=2", "train.precision=fp32"]),
    Layout(2, ["train.zero=3", "train.keep_weights=true", "train.offload_state=true", "train.micro_batch=2"]),
    Layout(2, ["train.zero=3", "train.precision=bf16"]),
    Layout(2, ["train.zero=1", "train.precision=fp32"]),
    Layout(2, ["train.zero=2", "train.precision=bf16"]),
    Layout(2, ["train.zero=3", "train.precision=fp32"]),
    Layout(2, ["train.zero=1", "train.precision=bf16"]),
    Layout(2, ["train.zero=2", "train.precision=fp32"]),
]


def checkpoints(run_dir: Path) -> list[Path]:
    return sorted(run_dir.glob("checkpoints/step-*"))


def strike(fault: str, job: Running, run_dir: Path, chance: random.Random) -> bool:
    """Whether the fault hit a job that was still training."""
    wait_until(lambda: job.is_over() or "\nstep " in job.output(), HANG_SECONDS, "a step")
    if fault == "truncated file":
        wait_until(lambda: job.is_over() or len(checkpoints(run_dir)) > 1, HANG_SECONDS, "two checkpoints")
    # This delay only chooses the moment. A fault that comes too late is tried again in the next run.
    time.sleep(chance.uniform(0, 0.5))
    while "save" in fault and not job.is_over() and not any(run_dir.glob("checkpoints/.partial-*/*/*")):
        time.sleep(0.001)
    if job.is_over() or "finished" in job.output():
        return False
    if fault == "full disk":
        fill_disk(job, run_dir, room=chance.randrange(300_000))
        return "cannot write" in job.end().output
    victims = job.ranks if "all" in fault or fault == "truncated file" else [chance.choice(job.ranks)]
    for rank in victims:
        with contextlib.suppress(ProcessLookupError):
            os.kill(rank.pid, signal.SIGTERM if fault == "SIGTERM" else signal.SIGKILL)
    ended = job.end()
    if fault == "SIGTERM":
        assert checkpoints(run_dir)[-1].name == f"step-{steps_logged(run_dir):08d}", ended.output
    if fault == "truncated file":
        file = chance.choice(sorted(checkpoints(run_dir)[-1].rglob("*.*")))
        os.truncate(file, chance.randrange(file.stat().st_size))
    return ended.failed


def fill_disk(job: Running, run_dir: Path, room: int) -> None:
    if os.path.ismount(run_dir.parent):
        with contextlib.suppress(OSError):
            (run_dir.parent / "filling").write_bytes(bytes(max(0, shutil.disk_usage(run_dir).free - room)))
    else:
        resource.prlimit(job.ranks[1].pid, resource.RLIMIT_FSIZE, (4096, 4096))


def survive(
    config: Path, run_dir: Path, options: list[str], ranks: int, faults: list[str], chance: random.Random
) -> Counter[str]:
    """One run to its end, through as many of the faults as it lasts for."""
    struck: Counter[str] = Counter()
    for fault in faults:
        job = start_training(config, run_dir, *options, ranks=ranks)
        hit = strike(fault, job, run_dir, chance)
        (run_dir.parent / "filling").unlink(missing_ok=True)
        if not hit:
            assert not job.end().failed, job.end().output
            break
        struck[fault] += 1
    train(config, run_dir, *options, ranks=ranks)
    return struck


def campaign(count: int, seed: int, folder: Path, disk: Path, steps: int = 60) -> Counter[str]:
    config = write_run(folder)
    chance = random.Random(seed)
    struck = Counter[str]()
    layouts = itertools.cycle(enumerate(LAYOUTS))
    while struck.total() < count:
        number, layout = next(layouts)
        options = [*layout.overrides, f"train.steps={steps}", "eval.every=10"]
        unbroken = folder / f"unbroken-{number}"
        if not unbroken.exists():
            train(config, unbroken, *options, ranks=layout.ranks)
        run_dir = disk / "run"
        faults = sorted(chance.sample(FAULTS, len(FAULTS)), key=lambda fault: struck[fault])  # the rarest first
        struck += survive(config, run_dir, options, layout.ranks, faults[: count - struck.total()], chance)
        assert column(metrics(run_dir), "step", *CURVES) == column(metrics(unbroken), "step", *CURVES)
        assert board_points(run_dir) == board_points(unbroken)
        print(f"{layout}: the same to the bit; {struck.total()} faults so far", flush=True)
        shutil.rmtree(run_dir)
    return struck
