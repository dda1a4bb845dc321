"""Time longcarry beside its peers: the GPU set where there is a GPU, or else the CPU set.

Under TRITON_INTERPRET=1 it makes a dry run of the GPU set at toy size. docs/performance.md has the method.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed import table
from benchmarks.speed.job import Job
from benchmarks.speed.table import Row
from tests.offline import ROOT, gpu_name, run, use_checkout_and_wheels

Call = tuple[str, ...]  # The name of a function under benchmarks/ that yields rows, and then its arguments.

PLAIN = ("model.dsrn=null", "model.moda=null")
RECIPES = ("qwen2-0.5b-dsrn-moda", "qwen2-0.5b-dsrn", "wyrm", "small", "tiny")
COMMON: dict[str, list[Call]] = {
    "start-up": [("speed.start_up:answers",)],
    "recurrences": [("speed.operations:compare", name) for name in ("scan", "linear")],
    "attention": [("speed.operations:compare", name) for name in ("depth", "window", "loss")],
}
GPU_SET = COMMON | {"rival": [("rival.check:gradients",)]}
for recipe in RECIPES:
    GPU_SET[f"tune-{recipe}"] = [("rival.train:tune", recipe)]
    GPU_SET[recipe] = [("speed.steps:train", recipe), ("rival.train:train", recipe)]
GPU_SET["options"] = [
    ("speed.steps:train", "qwen2-0.5b-dsrn", key) for key in ("train.micro_batch=auto", "train.fp8=true")
]
GPU_SET["options"].append(("rival.train:train_in_fp8", "qwen2-0.5b-dsrn"))
CPU_SET = COMMON | {
    "scaling": [("speed.scaling:tenfold",)],
    "small": [
        ("speed.plain:train", "small", *PLAIN),
        ("speed.steps:train", "small", *PLAIN),
        ("speed.overhead:train", "small"),
        ("speed.steps:train_on_mixed_lengths", "small"),
        ("speed.steps:train", "small", *PLAIN, "train.compile=true"),
        ("speed.steps:train", "small", "train.compile=true"),
    ],
}


def perform(call: Call, job: Job) -> None:
    """Make a call in a process of its own, so that a crash, a hang or a lack of memory costs only its own rows."""
    results = Path(job.results)
    name = " ".join(call)
    before = len(table.read(results))
    command = [sys.executable, "-m", "benchmarks.speed.job", json.dumps(job), *call]
    status, output = run(command, Path(job.scratch, "log"), job.deadline)
    with results.with_name("log.txt").open("a") as log:
        log.write(f"--- {name}\n{output}\n")
    if status:
        last = output.strip().rpartition("\n")[2][:200]
        why = "out of time" if time.monotonic() > job.deadline else f"exit status {status}: {last}"
        table.append(results, Row("unfinished", name, failure=why))
    rows = table.read(results)
    results.with_name("table.md").write_text(table.render(rows))
    failures = [f"\n    FAILED {row.side}: {row.failure}" for row in rows[before:] if row.failure]
    print(f"{time.time() - job.launched:4.0f} s  {name}", *failures, flush=True)


def perform_part(calls: list[Call], job: Job, deadline: float) -> None:
    """A call may take twice its even share of the time that is left, so that a hang leaves time for the later calls."""
    for done, call in enumerate(calls):
        seconds_left = deadline - time.monotonic()
        share = seconds_left * min(1, 2 / (len(calls) - done))
        perform(call, job._replace(launched=time.time(), deadline=time.monotonic() + share))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.epilog = f"GPU parts: {', '.join(GPU_SET)}. CPU parts: {', '.join(CPU_SET)}."
    parser.epilog += ' For prices on the null GPU: make bench ARGS="calculated --help".'
    parser.add_argument("words", nargs="*", metavar="PART | key=value", help="no part means all; keys go to both sides")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/bench", help="for the table, results and log")
    parser.add_argument("--seconds", type=int, default=450, help="each part's deadline (%(default)s)")
    parser.add_argument("--toy", action="store_true", help="tiny shapes, to try the benchmark itself")
    options = parser.parse_intermixed_args()
    gpu = gpu_name()
    dry_run = not gpu and os.environ.get("TRITON_INTERPRET") == "1"
    parts = GPU_SET if gpu or dry_run else CPU_SET
    overrides = [word for word in options.words if "=" in word]
    chosen = [word for word in options.words if "=" not in word] or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)} on this machine; choose from {', '.join(parts)}")
    if not gpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    options.out.mkdir(parents=True, exist_ok=True)
    results = options.out.resolve() / "results.jsonl"
    for path in (results, results.with_name("log.txt")):
        path.write_text("")
    with tempfile.TemporaryDirectory() as scratch:
        began = time.monotonic()
        use_checkout_and_wheels(Path(scratch, "site"))
        job = Job("cuda" if gpu else "cpu", dry_run, options.toy or dry_run, overrides, scratch, str(results))
        perform(("speed.measure:floors",), job._replace(launched=time.time(), deadline=began + options.seconds))
        for part in chosen:
            perform_part(parts[part], job, deadline=began + options.seconds)
            began = time.monotonic()
    rows = table.read(results)
    print(f"\n{table.render(rows)}\nThe table, the results and the log are in {options.out}")
    sys.exit(any(row.failure or row.differs for row in rows))


if __name__ == "__main__":
    main()
