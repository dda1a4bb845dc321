"""What each part is worth, on long documents, at a size that a CPU can finish.

    python -m benchmarks.ablation DOCUMENTS --out DIR

The same command goes on after an interruption.
"""

import argparse
import json
import resource
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.runs import longcarry, train

LEAST_BYTES, VOCABULARY, SEEDS = 16_384, 1024, (0, 1, 2)
SHAPE = f"""
    model.vocab_size={VOCABULARY} model.hidden_size=64 model.intermediate_size=192 model.num_attention_heads=2
    model.window=32 model.moda=null data.lanes=8 data.chunk=128 data.chunks_per_step=4 train.steps=250
    optimizer.name=adamw eval.every=1e6 eval.tokens=131072 eval.pictures=false checkpoint.every=1e6
"""
COLUMNS = ("val_bits_per_byte", "val_memory_gain", "seconds")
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


def result_of(shards: Path, run_dir: Path, options: str, seed: int) -> dict[str, float]:
    """On one thread. The time is the processor's, start-up included, so that other work does not count."""
    if not (result := run_dir / "result.json").exists():
        data = [f"data.train={shards}", f"data.validation={shards}/validation"]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        last = train("tiny", run_dir, *data, *SHAPE.split(), *options.split(), f"seed={seed}", threads=1)[-1]
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        result.write_text(json.dumps(last | {"seconds": seconds}))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path, help=f"a folder; its .txt files of {LEAST_BYTES:,} bytes or more count")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    if not ((shards := options.out / "shards") / "manifest.json").exists():
        files = sorted(file for file in options.documents.rglob("*.txt") if file.stat().st_size >= LEAST_BYTES)
        longcarry("shard", *files, "--out", shards, "--train-tokenizer", VOCABULARY, "--held-out", 0.1)
    results: dict[str, list[dict[str, float]]] = {name: [] for name in VARIANTS}
    for seed in SEEDS:
        for name, variant in VARIANTS.items():
            results[name].append(result_of(shards, options.out / f"{name} {seed}", variant, seed))
            print(f"seed {seed}, {name}: {results[name][-1]['val_bits_per_byte']:.4f}", flush=True)
    print(
        "\n| variant | bits a byte | against plain, seed by seed | memory gain, nats | seconds |\n" + "|---" * 5 + "|"
    )
    plain = [run["val_bits_per_byte"] for run in results["plain Qwen2"]]
    for name, runs in results.items():
        bits, gain, seconds = ([run[key] for run in runs] for key in COLUMNS)
        change = [ours - its for ours, its in zip(bits, plain, strict=True)]
        spreads = f"{fmean(bits):.3f} ± {stdev(bits):.3f} | {fmean(change):+.3f} ± {stdev(change):.3f}"
        print(f"| {name} | {spreads} | {fmean(gain):.3f} | {fmean(seconds):.0f} |")


if __name__ == "__main__":
    main()
