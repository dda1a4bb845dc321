"""Time longcarry beside its peers on this machine's CPU, in one run: `make bench`."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import webdataset
from transformers import Qwen2Config, Qwen2ForCausalLM

from longcarry.configs.data import DataConfig
from longcarry.configs.load import load_config
from longcarry.data.batches import batches
from longcarry.data.corpus import Corpus
from longcarry.data.layout import deal
from longcarry.data.mixture import Mixture
from longcarry.data.tokenizer import BYTES
from longcarry.data.writer import write_shards
from longcarry.launch.trainer.hardware import keep_freed_memory

LONGCARRY = Path(sys.executable).with_name("longcarry")
DOCUMENT, STEPS = 2048, 4
SMALL = load_config("small")
TOKENS = SMALL.data.chunk  # in a step: one lane's


def median_seconds(function: Callable[[], object], repeats: int = STEPS) -> float:
    """Without the first call, which warms up."""
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def shards(folder: Path, lengths: np.ndarray) -> Path:
    random, vocabulary = np.random.default_rng(0), SMALL.model.vocab_size
    tokenizer = BYTES._replace(vocab_size=vocabulary, eos_id=vocabulary - 1)
    write_shards((random.integers(vocabulary - 1, size=length - 1) for length in lengths), folder, tokenizer)
    return folder


def longcarry_rate(data: Path, *overrides: str) -> float:
    with tempfile.TemporaryDirectory() as run_dir:
        options = [f"run_dir={run_dir}", f"data.train={data}", "data.lanes=1", f"train.steps={STEPS}", *overrides]
        subprocess.run([LONGCARRY, "train", "small", *options], check=True, stdout=subprocess.DEVNULL)
        lines = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    return statistics.median(json.loads(line)["tokens_per_s"] for line in lines[1:])


def transformers_rate(rows: int) -> float:
    shape = SMALL.model.model_dump(exclude={"window", "sinks", "dsrn", "moda", "attention_bias", "rope_theta"})
    model = Qwen2ForCausalLM(Qwen2Config(**shape, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        for tokens in torch.randint(SMALL.model.vocab_size, (TOKENS // DOCUMENT, DOCUMENT)).split(rows):
            model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return TOKENS / median_seconds(step)


def reading_rates(folder: Path) -> tuple[float, float]:
    """Our packed batches, and the stock pipeline that only decodes the same shards."""
    corpus, data = Corpus(folder, 8), DataConfig(train=str(folder), lanes=8, chunk=8192)
    tokens, tars = corpus.manifest.tokens, [str(folder / shard.file) for shard in corpus.manifest.shards]

    def ours() -> None:
        for _ in islice(batches(Mixture.of(corpus), data, 0, deal(8, 8, 0, 1), {}), tokens // data.tokens_per_step):
            pass

    def stock() -> None:
        for _ in webdataset.WebDataset(tars, shardshuffle=False).decode():
            pass

    return tokens / median_seconds(ours, 3), tokens / median_seconds(stock, 3)


def main() -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    keep_freed_memory()  # for the peer too, as its user could
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, fp32\n{'':<52}{'tokens/s':>12}{'ratio':>7}")

    def show(what: str, rate: float, peer: float) -> None:
        print(f"{what:<52}{rate:>12,.0f}{rate / peer:>7.2f}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        mixed = np.random.default_rng(0).geometric(1 / 665, 20_000) + 1
        long, short = shards(Path(scratch, "long"), np.full(64, DOCUMENT)), shards(Path(scratch, "short"), mixed)
        peer, plain = max(transformers_rate(rows) for rows in (1, 4)), ("model.dsrn=null", "model.moda=null")
        show("transformers' Qwen2", peer, peer)
        show("small, DSRN and MoDA off", longcarry_rate(long, *plain), peer)
        show("small", longcarry_rate(long), peer)
        show("small, compiled", longcarry_rate(long, "train.compile=true"), peer)
        show("small, documents of mixed lengths", longcarry_rate(short), peer)
        ours, stock = reading_rates(short)
        show("webdataset, decoding", stock, stock)
        show("lanes, shuffled, checked and packed", ours, stock)
    seconds = median_seconds(lambda: subprocess.run([LONGCARRY, "--help"], check=True, stdout=subprocess.DEVNULL))
    print(f"longcarry --help: {seconds:.2f} s")


if __name__ == "__main__":
    main()
