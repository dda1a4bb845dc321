"""An ablation of the model's parts on long documents, at a size that a CPU can finish.

    python -m benchmarks.ablation DOCUMENTS --out DIR

After an interruption, the same command continues where it stopped.
"""

import argparse
import json
import resource
from pathlib import Path
from statistics import fmean, stdev

from benchmarks.runs import longcarry, train

LEAST_BYTES = 16_384
VOCABULARY = 1024
SEEDS = (0, 1, 2)
SHAPE = f"""
    model.vocab_size={VOCABULARY} model.hidden_size=64 model.intermediate_size=192 model.num_attention_heads=2
    model.window=32 model.moda=null data.lanes=8 data.chunk=128 data.chunks_per_step=4 train.steps=250
    optimizer.name=adamw eval.every=1e6 eval.tokens=131072 eval.pictures=false checkpoint.every=1e6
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


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def result_of(shards: Path, run_dir: Path, options: str, seed: int) -> dict[str, float]:
    """The last metrics of a run on one thread, and its CPU time with start-up, which other work does not affect."""
    result = run_dir / "result.json"
    if not result.exists():
        data = [f"data.train={shards}", f"data.validation={shards}/validation"]
        before = _cpu_seconds_of_children()
        last = train("tiny", run_dir, *data, *SHAPE.split(), *options.split(), f"seed={seed}", threads=1)[-1]
        seconds = _cpu_seconds_of_children() - before
        result.write_text(json.dumps(last | {"seconds": seconds}))
    return json.loads(result.read_text())


def print_table(results: dict[str, list[dict[str, float]]]) -> None:
    print("\n| variant | bits a byte | against plain, seed by seed | memory gain, nats | seconds |")
    print("|---|---|---|---|---|")
    plain_bits = [run["val_bits_per_byte"] for run in results["plain Qwen2"]]
    for name, runs in results.items():
        bits = [run["val_bits_per_byte"] for run in runs]
        change = [variant - plain for variant, plain in zip(bits, plain_bits, strict=True)]
        gain = fmean(run["val_memory_gain"] for run in runs)
        seconds = fmean(run["seconds"] for run in runs)
        spreads = f"{fmean(bits):.3f} ± {stdev(bits):.3f} | {fmean(change):+.3f} ± {stdev(change):.3f}"
        print(f"| {name} | {spreads} | {gain:.3f} | {seconds:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path, help=f"a folder; its .txt files of {LEAST_BYTES:,} bytes or more count")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    shards = options.out / "shards"
    if not (shards / "manifest.json").exists():
        files = sorted(file for file in options.documents.rglob("*.txt") if file.stat().st_size >= LEAST_BYTES)
        longcarry("shard", *files, "--out", shards, "--train-tokenizer", VOCABULARY, "--held-out", 0.1)
    results: dict[str, list[dict[str, float]]] = {name: [] for name in VARIANTS}
    for seed in SEEDS:
        for name, variant in VARIANTS.items():
            result = result_of(shards, options.out / f"{name} {seed}", variant, seed)
            results[name].append(result)
            print(f"seed {seed}, {name}: {result['val_bits_per_byte']:.4f}", flush=True)
    print_table(results)


if __name__ == "__main__":
    main()
