"""What each part is worth, on long documents, at a size that a CPU can finish.

    python -m benchmarks.ablation DOCUMENTS --out DIR

The same command goes on after an interruption.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

LONGCARRY = [sys.executable, "-c", "from longcarry.launch.cli import main; main()"]
LEAST_BYTES, VOCABULARY, SEEDS = 16_384, 1024, (0, 1, 2)
SHAPE = f"""
    model.vocab_size={VOCABULARY} model.hidden_size=64 model.intermediate_size=192 model.num_attention_heads=2
    model.window=32 model.moda=null data.lanes=8 data.chunk=128 data.chunks_per_step=4 train.steps=250
    eval.every=1e6 eval.tokens=131072 eval.pictures=false checkpoint.every=1e6
"""
VARIANTS = {
    "plain Qwen2": "model.dsrn=null",
    "DSRN, gate_bias_init": "model.dsrn.half_life=null",
    "DSRN, spread half-lives": "",
    "DSRN, carry none": "train.carry=none",
    "DSRN, carry exact": "train.carry=exact",
    "MoDA, linear path": "model.dsrn=null model.moda.depth=false",
    "MoDA, depth path": "model.dsrn=null model.moda.linear=false",
    "plain Qwen2, Muon": "model.dsrn=null optimizer.name=muon",
    "DSRN, Muon": "optimizer.name=muon",
}


def train(shards: Path, run_dir: Path, options: str, seed: int) -> dict[str, float]:
    """On one thread. The time is the processor's, start-up included, so that other work does not count."""
    if not (result := run_dir / "result.json").exists():
        paths = [f"run_dir={run_dir}", f"data.train={shards}", f"data.validation={shards}/validation"]
        command = [*LONGCARRY, "train", "tiny", *paths, *SHAPE.split(), *options.split(), f"seed={seed}"]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        last = json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])
        result.write_text(json.dumps(last | {"seconds": seconds}))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path, help=f"a folder; its .txt files of {LEAST_BYTES:,} bytes or more count")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    if not ((shards := options.out / "shards") / "manifest.json").exists():
        files = sorted(file for file in options.documents.rglob("*.txt") if file.stat().st_size >= LEAST_BYTES)
        how = ["--train-tokenizer", str(VOCABULARY), "--held-out", "0.1"]
        subprocess.run([*LONGCARRY, "shard", *files, "--out", shards, *how], check=True)
    results: dict[str, list[dict[str, float]]] = {name: [] for name in VARIANTS}
    for seed in SEEDS:
        for name, variant in VARIANTS.items():
            results[name].append(train(shards, options.out / f"{name} {seed}", variant, seed))
            print(f"seed {seed}, {name}: {results[name][-1]['val_bits_per_byte']:.4f}", flush=True)
    print("\n| variant | bits a byte | memory gain, nats | seconds |\n|---|---|---|---|")
    for name, runs in results.items():
        bits, gain, seconds = (
            [run[key] for run in runs] for key in ("val_bits_per_byte", "val_memory_gain", "seconds")
        )
        print(f"| {name} | {fmean(bits):.3f} ± {stdev(bits):.3f} | {fmean(gain):.3f} | {fmean(seconds):.0f} |")


if __name__ == "__main__":
    main()
