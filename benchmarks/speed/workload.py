"""What both sides are given: a configuration, and documents of random tokens."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple, Self

import numpy as np

from benchmarks.speed.job import Job
from benchmarks.speed.table import Row
from longcarry.configs.data import BUILT_IN_CORPUS
from longcarry.configs.load import load_config
from longcarry.configs.schema import Config
from longcarry.data.loader.batches import MicroBatch, batches
from longcarry.data.loader.layout import assign_lanes
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from longcarry.launch.corpora import open_corpora
from longcarry.model.flops import flops_per_token
from longcarry.model.weights import shapes_of

MEAN_LENGTH = 665  # of documents of mixed lengths
ANY_DATA = (f"data.train={BUILT_IN_CORPUS}", "model.eos_token_id=null")  # so that any recipe loads
STEP_TOLERANCE = {"fp32": 1e-3, "bf16": 3e-2}


def toy_model(recipe: str, head_dim: int = 16) -> list[str]:
    """Overrides that keep the recipe's switches, grouped queries, and a layer of each kind."""
    model = load_config(recipe, ANY_DATA).model
    sizes = {"vocab_size": 320, "hidden_size": 2 * head_dim, "intermediate_size": 64, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "window": head_dim}
    sizes |= {"dsrn.stride": 3, "dsrn.state_dim": 16} if model.dsrn else {}
    sizes |= {"moda.depth_kv_heads": 1} if model.moda else {}
    return [f"model.{key}={size}" for key, size in sizes.items()]


def overrides_for(job: Job, recipe: str, *more: str) -> list[str]:
    overrides = [*ANY_DATA, f"train.precision={'bf16' if job.device == 'cuda' else 'fp32'}"]
    steps = 2 if job.toy else 3 if job.device == "cuda" else 5  # on a CPU, the heap still grows in the first two
    overrides += [f"train.steps={steps}", "optimizer.name=adamw"]  # as the peers
    if job.toy:
        overrides += [*toy_model(recipe), "data.lanes=2", "data.chunk=64", "train.micro_batch=1"]
    if job.rehearsal:
        overrides += ["train.kernels=triton"]
    elif job.device == "cpu":
        overrides += ["data.lanes=1"]
    if "train.fp8=true" in more and job.device == "cpu":  # it needs bf16, which the interpreter gets wrong
        overrides += ["train.precision=bf16", "train.kernels=portable"]
    return [*overrides, *job.overrides, *more]


def mixed_lengths(tokens: int, job: Job) -> np.ndarray:
    """Geometric, and at least `tokens` in all."""
    lengths = np.random.default_rng(0).geometric(1 / (12 if job.toy else MEAN_LENGTH), tokens) + 1
    return lengths[: lengths.cumsum().searchsorted(tokens) + 1]


class Workload(NamedTuple):
    """Whole steps of a recipe. Documents of one length end at every cut, so a side that carries no state agrees."""

    recipe: str
    overrides: list[str]
    config: Config
    length: int  # of each document; 0 for mixed lengths

    @classmethod
    def of(cls, job: Job, recipe: str, *more: str, mixed: bool = False) -> Self:
        overrides = overrides_for(job, recipe, *more)
        config = load_config(recipe, overrides)
        vocabulary, tokens = config.model.vocab_size, config.train.steps * config.data.tokens_per_step
        longest = (32 if job.toy else 1024) if job.is_gpu_set else config.model.window  # plain Qwen2 has no window
        length = 0 if mixed else math.gcd(longest, config.data.chunk)
        if not (folder := Path(job.scratch, f"shards-{vocabulary}-{length}-{tokens}")).exists():
            lengths = mixed_lengths(tokens, job) if mixed else [length] * (tokens // length)
            random, tokenizer = np.random.default_rng(0), BYTES._replace(vocab_size=vocabulary, eos_id=vocabulary - 1)
            write_shards((random.integers(vocabulary - 1, size=size - 1) for size in lengths), folder, tokenizer)
        overrides.append(f"data.train={folder}")
        return cls(recipe, overrides, load_config(recipe, overrides), length)

    def steps(self, rows: int) -> Iterator[list[MicroBatch]]:
        """The tokens that `longcarry train` takes in each step."""
        data, (mixture, _) = self.config.data, open_corpora(self.config, Path())
        for batch in batches(mixture, data, self.config.seed, assign_lanes(data.lanes, rows, 0, 1), {}):
            yield [micro for chunks in batch.groups for micro in chunks]

    def row(self, side: str, seconds: list[float], memory: float, first: list[float], keys: float | None = None) -> Row:
        """`first` is the first step's loss and gradient norm. `keys` are those of a query, for mixed lengths."""
        model, tokens = self.config.model, self.config.data.tokens_per_step
        keys = keys or float(np.arange(1, self.length + 1).clip(max=model.window).mean())
        return Row(
            f"step of {self.recipe}",
            side,
            median(seconds),
            memory,
            tokens=tokens,
            flops=tokens * flops_per_token(model, shapes_of(model), keys),
            tolerance=STEP_TOLERANCE[self.config.train.precision],
            problem=f"{self.recipe}, {self.config.train.precision}, {self.length}, {model.dsrn}, {model.moda}",
            values=first,
            note=f"{f'{self.length:,}-token' if self.length else 'mixed'} documents, {keys:,.0f} keys a query",
        )
