"""The held-out loss of runs in fp8 beside the same runs in bf16, at a size that a CPU can finish.

    python -m benchmarks.fp8 DOCUMENTS --out DIR [key=value ...]

After an interruption, the same command continues where it stopped.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.runs import longcarry
from longcarry.launch.cli import main as command

VOCABULARY = 1024
SETTINGS = f"""
    model.vocab_size={VOCABULARY} train.precision=bf16 train.steps=300 eval.every=1e6 eval.tokens=131072
    eval.pictures=false
"""


class ProductsThroughFp32(TorchDispatchMode):
    """Sum bf16 products in fp32 and round once, as a GPU does. A CPU without bf16 is then thirty times as fast."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        is_product = op.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm")
        if not (is_product and args[0].is_cpu and args[0].dtype == torch.bfloat16):
            return op(*args, **options)
        out = options.pop("out", None)
        result = op.overloadpacket(*(factor.float() for factor in args), **options).bfloat16()
        return result if out is None else out.copy_(result)


def held_out_loss(run_dir: Path, keys: list[str]) -> float:
    torch.set_num_threads(1)
    with ProductsThroughFp32():
        command(["train", "tiny", f"run_dir={run_dir}", *keys])
    return json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path, help="a folder of .txt files")
    parser.add_argument("keys", nargs="*", metavar="key=value", help="for both runs")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_intermixed_args()
    shards = options.out / "shards"
    if not (shards / "manifest.json").exists():
        files = sorted(options.documents.rglob("*.txt"))
        longcarry("shard", *files, "--out", shards, "--train-tokenizer", VOCABULARY, "--held-out", 0.1)
    keys = [f"data.train={shards}", f"data.validation={shards}/validation", *SETTINGS.split(), *options.keys]
    lines = []
    for seed in range(options.seeds):
        losses = []
        for fp8 in ("false", "true"):
            run_dir = options.out / f"fp8={fp8} seed={seed}"
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                losses.append(
                    process.submit(held_out_loss, run_dir, [*keys, f"seed={seed}", f"train.fp8={fp8}"]).result()
                )
        plain, narrow = losses
        lines.append(f"seed {seed}: {plain:.4f} in bf16, {narrow:.4f} in fp8, {narrow / plain - 1:+.2%}")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
