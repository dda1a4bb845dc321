"""`make gpu-check`: the kernel and model tests, and real steps of the whole model, on a GPU host with no network.

All parts run side by side against one deadline. A failure stops nothing, and the output ends in one table.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.offline import ROOT, gpu_name, run, use_checkout_and_wheels

TEST_FILES = [*sorted(ROOT.glob("tests/kernels/test_*.py")), *sorted(ROOT.glob("tests/model/test_*.py"))]
STEPS = 6
# Two lanes a step, on the bytes of Python's library, which any host has. The model and the chunk are the recipe's.
SHORT_RUN = [
    *("data.train=python-stdlib", "model.eos_token_id=null", "data.lanes=2", "train.micro_batch=1", "eval.tokens=1"),
    *(f"train.steps={STEPS}", "optimizer.warmup_steps=2"),
]
# With no momentum and no clipping, the first moment in the checkpoint is the step's gradient.
ONE_MORE_STEP = [f"train.steps={STEPS + 1}", "optimizer.betas=[0, 0.95]", "optimizer.momentum=0", "optimizer.clip=null"]
RECOMPUTE = "train.activation_checkpointing=true"
REFERENCE = "eager portable fp32"
BRANCHES = {
    REFERENCE: ["train.kernels=portable", "train.compile=false", "train.precision=fp32", RECOMPUTE],
    "ZeRO-1, compiled": ["train.compile=true"],
    "ZeRO-3, compiled": ["train.compile=true", "train.zero=3", RECOMPUTE],
}
# There are no sinks, because a GPU sums their gradient in no fixed order.
REPLAY = ["train.precision=bf16", "train.compile=false", "train.carry=exact", "data.chunks_per_step=3", "model.sinks=0"]
GRADIENT_TOLERANCE = 0.1  # This allows for bf16's rounding through all layers.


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
    """Run the kernel and model tests, and return a row of the table for each file."""
    outcomes = scratch / "outcomes"
    outcomes.touch()
    os.environ["GPU_CHECK_OUTCOMES"] = str(outcomes)
    options = ["-p", "tests.gpu_check", "-q", "--tb=short", "--show-capture=no", "--no-summary", f"-n{workers}"]
    files = [file for file in TEST_FILES if file.name != "test_ahead_of_time.py"]  # That one needs no GPU.
    _, output = run([sys.executable, "-m", "pytest", *options, *files], scratch / "tests.log", deadline)
    print(output)
    last = {}
    for test, outcome in map(json.loads, outcomes.read_text().splitlines()):
        if last.get(test, "unfinished") == "unfinished" or outcome == "failed":
            last[test] = outcome
    counts = defaultdict(Counter)
    for test, outcome in last.items():
        counts[ROOT / test.partition("::")[0]][outcome] += 1
    rows = []
    for file in files:
        good = bool(counts[file]) and set(counts[file]) <= {"passed", "skipped"}
        detail = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts[file].items()))
        rows.append((f"{file.parent.name}/{file.stem}", good, detail or "not collected"))
    return rows


def train(name, recipe, overrides, scratch, deadline):
    """Train one run. Returns the lines of its metrics, and what went wrong, or None."""
    run_dir = scratch / name
    command = [sys.executable, "-m", "longcarry.launch.train", recipe, f"run_dir={run_dir}", *SHORT_RUN, *overrides]
    status, output = run(command, scratch / f"{name}.log", deadline)
    print(f"--- {name}", *output.splitlines()[-40:], sep="\n")
    metrics = run_dir / "metrics.jsonl"
    lines = [json.loads(line) for line in metrics.read_text().splitlines()] if metrics.exists() else []
    if status:
        return lines, f"exit status {status} after {len(lines)} steps"
    if not all(line["grad_norm"] for line in lines):
        return lines, "a gradient was zero or not finite"
    return lines, "a kernel is wrong" if "NOT using" in output else None


def gradient_errors(checkpoint, reference):
    """The relative error of each kind of weight's first moment, over all the layers that have one."""
    import numpy as np
    from safetensors.numpy import load_file

    differences = Counter()
    sizes = Counter()
    for file in (reference / "optimizer").iterdir():
        kind = re.sub(r"\.\d+\.", ".*.", file.stem)
        expected = load_file(file)["exp_avg"]
        actual = load_file(checkpoint / "optimizer" / file.name)["exp_avg"]
        differences[kind] += np.square(actual - expected).sum(dtype=np.float64)
        sizes[kind] += np.square(expected).sum(dtype=np.float64)
    return {kind: float(np.sqrt(differences[kind] / size)) for kind, size in sizes.items() if size}


def run_training(recipe, scratch, deadline):
    """Train a few steps, so that DSRN has gradients too. Then branch, and compare the next step in each of BRANCHES."""
    lines, fault = train("trunk", recipe, ["train.compile=true"], scratch, deadline)
    if fault:
        return [("training", False, fault)]
    first = lines[0]
    last = lines[-1]
    detail = f"loss {first['loss']:.3f} to {last['loss']:.3f}, {last['peak_memory_gib']:.1f} GiB"
    rows = [("training", last["loss"] < first["loss"], detail)]

    def branch(name):
        keys = [f"checkpoint.branch_from={scratch / 'trunk'}", *ONE_MORE_STEP, *BRANCHES[name]]
        return train(name, recipe, keys, scratch, deadline)

    with ThreadPoolExecutor() as pool:
        branches = dict(zip(BRANCHES, pool.map(branch, BRANCHES), strict=True))
    expected, reference_fault = branches.pop(REFERENCE)
    rows.append((REFERENCE, not reference_fault, reference_fault or f"loss {expected[0]['loss']:.3f}"))
    for name, (lines, fault) in branches.items():
        if fault or reference_fault:
            rows.append((name, False, fault or "there is no reference"))
            continue
        errors = gradient_errors(*(scratch / one / f"checkpoints/step-{STEPS + 1:08d}" for one in (name, REFERENCE)))
        worst = max(errors, key=errors.get)
        gap = abs(lines[0]["loss"] / expected[0]["loss"] - 1)
        detail = f"loss within {gap:.1e}, gradients within {errors[worst]:.1e} ({worst})"
        rows.append((name, gap < 0.02 and errors[worst] < GRADIENT_TOLERANCE, detail))
    return rows


def run_replay(scratch, deadline):
    """Train with and without a CUDA graph, and compare the bits.

    The runs use `exact`, because it has every kind of pass. Their two groups of lanes take turns at one graph.
    """
    runs = []
    for replayed in ("true", "false"):
        lines, fault = train(
            f"cuda_graph={replayed}", "tiny", [*REPLAY, f"train.cuda_graph={replayed}"], scratch, deadline
        )
        if fault:
            return [("CUDA graph", False, fault)]
        runs.append([(line["loss"], line["grad_norm"]) for line in lines])
    if "CUDA graph" not in (scratch / "cuda_graph=true.log").read_text():
        return [("CUDA graph", False, "none was recorded")]
    equal = sum(replayed == plain for replayed, plain in zip(*runs, strict=True))
    return [("CUDA graph", equal == STEPS, f"{equal} of {STEPS} steps are the same to the bit as without it")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="qwen2-0.5b-dsrn-moda")
    parser.add_argument("--seconds", type=int, default=540, help="the deadline (%(default)s)")
    options = parser.parse_args()
    began = time.monotonic()
    deadline = began + options.seconds
    gpu = gpu_name()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        scratch = Path(folder)
        use_checkout_and_wheels(scratch / "site")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")  # By default each process would use every core.
        # Kernels are timed here on a busy GPU, and the node must not remember that choice.
        os.environ["TRITON_CACHE_DIR"] = str(scratch / "triton")
        workers = min(12, max(1, len(os.sched_getaffinity(0)) - 3))  # The training runs need the other cores.
        tests = pool.submit(run_tests, scratch, deadline, workers)
        replay = pool.submit(run_replay, scratch, deadline)
        training = run_training(options.recipe, scratch, deadline)
        table = [("GPU", bool(gpu), gpu or "none: all ran on the CPU"), *tests.result(), *replay.result(), *training]
    print(f"\n{options.recipe}, {time.monotonic() - began:.0f} s")
    for name, good, detail in table:
        print(f"{name:<28}{'ok' if good else 'FAILED':<8}{detail}")
    sys.exit(not all(good for _, good, _ in table))


if __name__ == "__main__":
    main()
