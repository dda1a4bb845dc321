"""`make gpu-check`: the kernel and model tests, and real steps of the whole model, on a GPU host with no network.

All parts run side by side against one deadline. A failure stops nothing, and the output ends in one table.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.offline import ROOT, gpu_name, run, use_checkout_and_wheels

TEST_FILES = [*sorted(ROOT.glob("tests/kernels/test_*.py")), *sorted(ROOT.glob("tests/model/test_*.py"))]
STEPS = 6
# Two lanes a step, on the bytes of Python's library, which any host has. The model and the chunk are the recipe's.
SHORT_RUN = [
    *("data.train=python-stdlib", "model.eos_token_id=null", "data.lanes=2", "train.micro_batch=1", "eval.tokens=1"),
    *(f"train.steps={STEPS}", "optimizer.warmup_steps=2"),
]


def pytest_collection_finish(session):
    """This file is also a pytest plug-in. It notes each outcome at once, so that the deadline loses none."""
    _note(*((item.nodeid, "unfinished") for item in session.items))


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        _note((report.nodeid, report.outcome))
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n" + "\n".join(report.longreprtext.splitlines()[-12:]), flush=True)


def _note(*outcomes):
    with Path(os.environ["GPU_CHECK_OUTCOMES"]).open("a") as file:
        file.writelines(json.dumps(outcome) + "\n" for outcome in outcomes)


def run_tests(scratch, deadline, workers):
    os.environ["GPU_CHECK_OUTCOMES"] = str(outcomes := scratch / "outcomes")
    outcomes.touch()
    options = ["-p", "tests.gpu_check", "-q", "--tb=short", "--show-capture=no", "--no-summary", f"-n{workers}"]
    files = [file for file in TEST_FILES if file.name != "test_ahead_of_time.py"]  # that one needs no GPU
    _, output = run([sys.executable, "-m", "pytest", *options, *files], scratch / "tests.log", deadline)
    print(output)
    last, counts = {}, defaultdict(Counter)
    for test, outcome in map(json.loads, outcomes.read_text().splitlines()):
        if last.get(test, "unfinished") == "unfinished" or outcome == "failed":
            last[test] = outcome
    for test, outcome in last.items():
        counts[ROOT / test.partition("::")[0]][outcome] += 1
    rows = []
    for file in files:
        good = bool(counts[file]) and set(counts[file]) <= {"passed", "skipped"}
        detail = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts[file].items()))
        rows.append((f"{file.parent.name}/{file.stem}", good, detail or "not collected"))
    return rows


def train(name, recipe, overrides, scratch, deadline):
    run_dir = scratch / name
    command = [sys.executable, "-m", "longcarry.launch.train", recipe, f"run_dir={run_dir}", *SHORT_RUN, *overrides]
    status, output = run(command, scratch / f"{name}.log", deadline)
    print(f"--- {name}", *output.splitlines()[-40:], sep="\n")
    metrics = run_dir / "metrics.jsonl"
    lines = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
    losses = [line["loss"] or math.nan for line in lines]
    if status or "NOT using" in output:
        return losses, (
            name,
            False,
            f"exit status {status} after {len(lines)} steps" if status else "a kernel is wrong",
        )
    detail = f"loss {losses[0]:.3f} to {losses[-1]:.3f}, {lines[-1]['peak_memory_gib']:.1f} GiB"
    return losses, (name, losses[-1] < losses[0] and all(line["grad_norm"] for line in lines), detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="qwen2-0.5b-dsrn-moda")
    parser.add_argument("--seconds", type=int, default=450, help="the deadline (%(default)s)")
    options, began = parser.parse_args(), time.monotonic()
    deadline = began + options.seconds
    gpu = gpu_name()
    runs = {
        "ZeRO-1, compiled": ["train.compile=true"],
        "ZeRO-3, eager": ["train.zero=3", "train.compile=false", "train.activation_checkpointing=true"],
    }
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        scratch = Path(folder)
        use_checkout_and_wheels(scratch / "site")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")  # or each process starts one worker a core
        tests = pool.submit(run_tests, scratch, deadline, min(12, max(1, len(os.sched_getaffinity(0)) - 3)))
        jobs = [pool.submit(train, name, options.recipe, run, scratch, deadline) for name, run in runs.items()]
        curves, rows = zip(*(job.result() for job in jobs), strict=True)
        gaps = [abs(a / b - 1) for a, b in zip(*curves, strict=False)]
        agree = len(gaps) == STEPS and all(gap < 0.02 for gap in gaps)
        agreement = ("the two runs agree", agree, f"losses within {max(gaps, default=math.nan):.1e}")
        table = [("GPU", bool(gpu), gpu or "none: all ran on the CPU"), *tests.result(), *rows, agreement]
    print(f"\n{options.recipe}, {time.monotonic() - began:.0f} s")
    for name, good, detail in table:
        print(f"{name:<28}{'ok' if good else 'FAILED':<8}{detail}")
    sys.exit(not all(good for _, good, _ in table))


if __name__ == "__main__":
    main()
