"""Run `longcarry` commands in processes of their own, as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path


def longcarry(*arguments: object, threads: int | None = None) -> None:
    limit = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    command = [sys.executable, "-c", "from longcarry.launch.cli import script; script()", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | limit)


def train(recipe: str, run_dir: Path, *overrides: str, threads: int | None = None) -> list[dict[str, float]]:
    """Train, and return the lines of the run's metrics.jsonl."""
    longcarry("train", recipe, f"run_dir={run_dir}", *overrides, threads=threads)
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
