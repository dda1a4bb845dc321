"""Two CPU ranks: a Muon update and a save beside another release's, and one long document with and without a ring.

    git worktree add ../before REVISION
    python -m benchmarks.scale update --against ../before --out DIR
    python -m benchmarks.scale ring --out DIR

Each rank has one thread. Bytes are counted on the loopback interface, so nothing else should be using it.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np

from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from tests.offline import ROOT

CHUNK = 2048
LAYOUTS = {
    "ZeRO-1, bf16": ["train.zero=1", "train.precision=bf16"],
    "ZeRO-2, fp32": ["train.zero=2"],
    "ZeRO-3, fp32": ["train.zero=3"],
}


def measure(checkout: Path, ranks: int, run_dir: Path, overrides: list[str], threads: int = 1) -> dict[str, float]:
    """Train `small` with the code in `checkout`. Returns the median of each measurement, without its first value."""
    packages = run_dir.with_name(f"{run_dir.name}-packages")
    packages.mkdir()
    (packages / "longcarry").symlink_to(checkout.absolute())
    variables = {"PYTHONPATH": str(packages), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": str(threads)}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    results = packages / "results.json"
    command = [*launcher, ROOT / "benchmarks/scale_rank.py", results, "small", f"run_dir={run_dir}", *overrides]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | variables)
    series = json.loads(results.read_text())
    lines = (run_dir / "metrics.jsonl").read_text().splitlines()
    series["tokens_per_s"] = [json.loads(line)["tokens_per_s"] for line in lines]
    return {name: median(values[1:] or values) for name, values in series.items()}


def update(out: Path, document: str, against: Path) -> None:
    """Each step has only 32 tokens, so that the passes take little time."""
    keys = [document, "data.lanes=2", "data.chunk=16", "optimizer.name=muon", "train.steps=9", "checkpoint.every=2"]
    print("| layout | release | all-to-alls | MB a step | update, ms | MB a save | stall of a save, ms |")
    print("|---|---|---|---|---|---|---|")
    for number, (layout, options) in enumerate(LAYOUTS.items()):
        for release, checkout in (("the other", against), ("this", ROOT)):
            found = measure(checkout, 2, out / f"{number}-{release}", keys + options)
            print(
                f"| {layout} | {release} | {found['all_to_alls']:.0f} | {found['step_bytes'] / 1e6:.0f} "
                f"| {1000 * found['update_seconds']:.0f} | {found['save_bytes'] / 1e6:.0f} "
                f"| {1000 * found['save_seconds']:.0f} |",
                flush=True,
            )


def ring(out: Path, document: str) -> None:
    print("| chunks a step | one rank, tokens/s | a ring of two | × one rank | one rank on both cores |")
    print("|---|---|---|---|---|")
    for chunks, steps in ((2, 6), (8, 3)):
        keys = [document, "data.lanes=1", f"data.chunk={CHUNK}", f"data.chunks_per_step={chunks}"]
        keys += ["train.carry=exact", f"train.steps={steps}"]
        alone, shared, threaded = (
            measure(ROOT, ranks, out / f"ring-{chunks}-{ranks}-{threads}", keys, threads)["tokens_per_s"]
            for ranks, threads in ((1, 1), (2, 1), (1, 2))
        )
        print(f"| {chunks} | {alone:,.0f} | {shared:,.0f} | {shared / alone:.2f} | {threaded:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["update", "ring"])
    parser.add_argument("--against", type=Path, default=ROOT, help="a checkout of another release")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    write_shards([np.random.default_rng(0).integers(256, size=64 * CHUNK)], out / "document", BYTES)
    document = f"data.train={out / 'document'}"
    if arguments.part == "update":
        update(out, document, arguments.against)
    else:
        ring(out, document)


if __name__ == "__main__":
    main()
