"""One process of the benchmark. It calls a function, and writes down each row as it comes."""

import json
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed import table


class Job(NamedTuple):
    device: str
    dry_run: bool  # Whether this is the GPU set on a CPU, under Triton's interpreter.
    toy: bool
    overrides: list[str]
    scratch: str
    results: str
    launched: float = 0.0  # When the process was launched, by time.time.
    deadline: float = 0.0  # When it will be killed, by time.monotonic.

    @property
    def is_gpu_set(self) -> bool:
        return self.dry_run or self.device == "cuda"


def explain(error: Exception) -> str:
    """Return one line about the error for the table, and print its traceback to the log."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"


def main(settings: str, function: str, *arguments: str) -> None:
    from longcarry.launch.runtime.environment import prepare_environment, quieten_deepspeed

    prepare_environment()
    quieten_deepspeed()
    job = Job(*json.loads(settings))
    for row in pkgutil.resolve_name(f"benchmarks.{function}")(job, *arguments):
        table.append(Path(job.results), row)


if __name__ == "__main__":
    main(*sys.argv[1:])
