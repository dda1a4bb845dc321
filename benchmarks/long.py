"""What `train.carry=exact` (full BPTT within a step) gains in recall, and what it costs in time and memory.

python -m benchmarks.long {recall,cost} --out DIR
"""

import argparse
import json
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.runs import longcarry, train
from longcarry.configs.load import load_config
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from longcarry.model.state import State

DISTANCES = (64, 92, 128, 160, 192, 256, 512)
VARIANTS = {
    "exact": [],
    "detached": ["train.carry=detached"],
    "none": ["train.carry=none"],
    "plain Qwen2, exact": ["model.dsrn=null"],
}
CHUNK = 2048
CHUNKS = 64


def recall(out: Path) -> None:
    shards = out / "shards"
    if not shards.exists():
        longcarry("recall", "--out", shards)
    print("| key at distance |", " | ".join(map(str, DISTANCES)), "|")
    print("|" + "---|" * (1 + len(DISTANCES)))
    for name, options in VARIANTS.items():
        train("recall", out / name, f"data.train={shards}", *options, threads=1)
        eval_options = ["--tokens", 1, "--chunk", 128, "--micro-batch", 64, "--recall", *DISTANCES]
        longcarry("eval", out / name, "--data", shards, "--out", out / name, *eval_options, threads=1)
        points = json.loads((out / name / "eval.json").read_text())["recall"]
        print(f"| {name} |", " | ".join(f"{point['accuracy']:.0%}" for point in points), "|", flush=True)


def cost(out: Path) -> None:
    shards = out / "document"
    if not shards.exists():
        write_shards([np.random.default_rng(0).integers(256, size=CHUNK * CHUNKS - 1)], shards, BYTES)

    def run(carry: str, chunks: int, steps: int) -> list[dict[str, float]]:
        data = [f"data.train={shards}", "data.lanes=1", f"data.chunk={CHUNK}", f"data.chunks_per_step={chunks}"]
        return train("small", out / f"{carry}-{chunks}", *data, f"train.carry={carry}", f"train.steps={steps}")

    def rate(carry: str) -> float:
        return median(line["tokens_per_s"] for line in run(carry, chunks=8, steps=2))

    print(f"8 chunks a step: exact takes {rate('detached') / rate('exact'):.2f} times the time of detached")
    one = run("detached", chunks=1, steps=3)[-1]
    many = run("exact", chunks=CHUNKS, steps=1)[-1]
    state = State.zeros(load_config("small").model, 1)
    stored = CHUNKS * sum(x.nbytes for x in state.tensors().values()) / 2**30
    peak = many["peak_memory_gib"]
    least = one["peak_memory_gib"]
    print(f"{CHUNKS} chunks a step: {many['tokens_per_s']:,.0f} tokens/s, {peak:.2f} GiB, {stored:.2f} of them states")
    print(f"the rest is {(peak - stored) / least:.2f} times the {least:.2f} GiB of one chunk")


def main() -> None:
    parts = {"recall": recall, "cost": cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.out)


if __name__ == "__main__":
    main()
