"""What both sides are given: a configuration, and documents of random tokens."""

import math
from collections.abc import Iterator
from itertools import chain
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

MEAN_LENGTH = 665  # The mean length of a document, where the lengths are mixed.
ANY_DATA = (f"data.train={BUILT_IN_CORPUS}", "model.eos_token_id=null")  # With these, any recipe loads.
STEP_TOLERANCE = {"fp32": 1e-3, "bf16": 3e-2}


def toy_model(recipe: str, head_dim: int = 16) -> list[str]:
    """Overrides that keep the recipe's switches, grouped queries, and a layer of each kind."""
    model = load_config(recipe, ANY_DATA).model
    sizes = {"vocab_size": 320, "hidden_size": 2 * head_dim, "intermediate_size": 64, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "window": head_dim}
    if model.dsrn:
        sizes |= {"dsrn.stride": 3, "dsrn.state_dim": 16}
    if model.moda:
        sizes |= {"moda.depth_kv_heads": 1}
    return [f"model.{key}={size}" for key, size in sizes.items()]


def overrides_for(job: Job, recipe: str, *more: str) -> list[str]:
    """The overrides under which this job runs a recipe. The user's come after ours, and `more` come last."""
    on_gpu = job.device == "cuda"
    precision = "bf16" if on_gpu else "fp32"
    steps = 3 if on_gpu else 5  # On a CPU, the heap is still growing during the first two steps.
    if job.toy:
        steps = 2
    # The optimizer is AdamW, because that is what the peers use.
    overrides = [*ANY_DATA, f"train.precision={precision}", f"train.steps={steps}", "optimizer.name=adamw"]
    if job.toy:
        overrides += [*toy_model(recipe), "data.lanes=2", "data.chunk=64", "train.micro_batch=1"]
    if job.dry_run:
        overrides += ["train.kernels=triton"]
    elif job.device == "cpu":
        overrides += ["data.lanes=1"]
    if "train.fp8=true" in more and job.device == "cpu":  # fp8 needs bf16, which Triton's interpreter gets wrong.
        overrides += ["train.precision=bf16", "train.kernels=portable"]
    return [*overrides, *job.overrides, *more]


def mixed_lengths(tokens: int, job: Job) -> np.ndarray:
    """Document lengths from a geometric distribution, just enough of them to add up to `tokens` or more."""
    mean = 12 if job.toy else MEAN_LENGTH
    lengths = np.random.default_rng(0).geometric(1 / mean, tokens) + 1
    return lengths[: lengths.cumsum().searchsorted(tokens) + 1]


class Workload(NamedTuple):
    """Whole steps of a recipe. Documents of one length end at every cut, so a side that carries no state agrees."""

    recipe: str
    overrides: list[str]
    config: Config
    length: int  # The length of each document, or 0 if the lengths are mixed.

    @classmethod
    def of(cls, job: Job, recipe: str, *more: str, mixed: bool = False) -> Self:
        overrides = overrides_for(job, recipe, *more)
        config = load_config(recipe, overrides)
        vocabulary = config.model.vocab_size
        tokens = config.train.steps * config.data.tokens_per_step
        longest = 32 if job.toy else 1024
        if not job.is_gpu_set:
            longest = config.model.window  # The peer is plain Qwen2. It has no window, so documents must fit in ours.
        length = 0 if mixed else math.gcd(longest, config.data.chunk)
        folder = Path(job.scratch, f"shards-{vocabulary}-{length}-{tokens}")
        if not folder.exists():
            lengths = mixed_lengths(tokens, job) if mixed else [length] * (tokens // length)
            random = np.random.default_rng(0)
            documents = (random.integers(vocabulary - 1, size=size - 1) for size in lengths)  # Each will gain an EOS.
            write_shards(documents, folder, BYTES._replace(vocab_size=vocabulary, eos_id=vocabulary - 1))
        overrides.append(f"data.train={folder}")
        return cls(recipe, overrides, load_config(recipe, overrides), length)

    def steps(self, rows: int) -> Iterator[list[MicroBatch]]:
        """The tokens that `longcarry train` takes in each step."""
        data = self.config.data
        mixture, _ = open_corpora(self.config, Path())
        for batch in batches(mixture, data, self.config.seed, assign_lanes(data.lanes, rows, 0, 1), {}):
            yield list(chain.from_iterable(batch.groups))

    def row(self, side: str, seconds: list[float], memory: float, first: list[float], keys: float | None = None) -> Row:
        """The table's row for these steps.

        `first` is the first step's loss and gradient norm. `keys` is the mean number of keys that a query sees, which
        must be given if the lengths are mixed.
        """
        model = self.config.model
        tokens = self.config.data.tokens_per_step
        documents = f"{self.length:,}-token" if self.length else "mixed"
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
            note=f"{documents} documents, {keys:,.0f} keys a query",
        )
