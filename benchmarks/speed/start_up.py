"""How soon the command line answers."""

import subprocess
import sys
import timeit
from collections.abc import Iterator
from statistics import median

from benchmarks.runs import longcarry
from benchmarks.speed.job import Job
from benchmarks.speed.table import Row


def _config_error() -> None:
    command = [sys.executable, "-m", "longcarry.launch.train", "small", "train.no_such_key=1"]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    if not said.startswith("longcarry: "):
        raise RuntimeError(f"a wrong key was answered with: {said}")


def answers(job: Job) -> Iterator[Row]:
    commands = {"longcarry --help": lambda: longcarry("--help"), "a config error": _config_error}
    for name, function in commands.items():
        seconds = timeit.repeat(function, number=1, repeat=1 if job.toy else 5)
        yield Row("start-up", name, median(seconds))
