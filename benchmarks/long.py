"""What `train.carry=exact` gives and what it costs: python -m benchmarks.long {recall,cost} --out DIR"""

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
CHUNK, CHUNKS = 2048, 64


def recall(out: Path) -> None:
    if not (shards := out / "shards").exists():
        longcarry("recall", "--out", shards)
    print("| key at distance |", " | ".join(map(str, DISTANCES)), "|\n|" + "---|" * (1 + len(DISTANCES)))
    for name, options in VARIANTS.items():
        train("recall", out / name, f"data.train={shards}", *options, threads=1)
        how = ["--tokens", 1, "--chunk", 128, "--micro-batch", 64, "--recall", *DISTANCES]
        longcarry("eval", out / name, "--data", shards, "--out", out / name, *how, threads=1)
        points = json.loads((out / name / "eval.json").read_text())["recall"]
        print(f"| {name} |", " | ".join(f"{point['accuracy']:.0%}" for point in points), "|", flush=True)


def cost(out: Path) -> None:
    if not (shards := out / "document").exists():
        write_shards([np.random.default_rng(0).integers(256, size=CHUNK * CHUNKS - 1)], shards, BYTES)

    def run(carry: str, chunks: int, steps: int) -> list[dict[str, float]]:
        options = (
            f"data.lanes=1 data.chunk={CHUNK} data.chunks_per_step={chunks} train.carry={carry} train.steps={steps}"
        )
        return train("small", out / f"{carry}-{chunks}", f"data.train={shards}", *options.split())

    rates = [median(line["tokens_per_s"] for line in run(carry, 8, 2)) for carry in ("detached", "exact")]
    print(f"8 chunks a step: exact takes {rates[0] / rates[1]:.2f} times the time of detached")
    one, many = run("detached", 1, 3)[-1], run("exact", CHUNKS, 1)[-1]
    stored = CHUNKS * sum(x.nbytes for x in State.zeros(load_config("small").model, 1).tensors().values()) / 2**30
    peak, least = many["peak_memory_gib"], one["peak_memory_gib"]
    print(f"{CHUNKS} chunks a step: {many['tokens_per_s']:,.0f} tokens/s, {peak:.2f} GiB, {stored:.2f} of them states")
    print(f"the rest is {(peak - stored) / least:.2f} times the {least:.2f} GiB of one chunk")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=(parts := {"recall": recall, "cost": cost}))
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.out)
