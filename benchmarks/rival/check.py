"""Compare the rival's loss and gradients with ours, on shared weights at toy size. Ours are portable, in fp32."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from benchmarks.rival import softmax
from benchmarks.rival.compilers import prepare
from benchmarks.rival.model import Rival
from benchmarks.speed.job import Job, explain
from benchmarks.speed.table import Row
from benchmarks.speed.workload import ANY_DATA, toy_model
from longcarry.configs.load import load_config
from longcarry.configs.schema import ModelConfig
from longcarry.data.loader.batches import MicroBatch
from longcarry.kernels.checks import TOLERANCE, relative_error
from longcarry.model.state import State
from longcarry.model.weights import assemble, initial_weight

RECIPE = "qwen2-0.5b-dsrn-moda"


def _by_kind(model: torch.nn.Module, loss: Tensor) -> dict[str, Tensor]:
    """The loss, and the gradient of each kind of weight, joined over all layers.

    They are joined because one small weight's gradient may cancel until only rounding error is left to compare.
    """
    loss.backward()
    kinds = {"loss": [loss.detach().view(1)]}
    for name, weight in sorted(model.named_parameters()):
        kind = re.sub(r"^\w+\.\d+\.", "", name)  # This drops a prefix such as "layers.3.".
        kinds.setdefault(kind, []).append(weight.grad.flatten())
    return {kind: torch.cat(parts).cpu() for kind, parts in kinds.items()}


def _rows(job: Job, model: ModelConfig, dtype: torch.dtype) -> Iterator[Row]:
    def weight_of(name: str, shape: Sequence[int]) -> Tensor:
        """Add noise to the initial values, at which DSRN has no effect and the softmax is flat."""
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(sum(name.encode())))
        return (initial_weight(model, 0, name, shape) + noise * model.hidden_size**-0.5).to(dtype).float()

    random = np.random.default_rng(0)
    shape = (2, 6 * model.window)
    tokens, targets = random.integers(model.vocab_size, size=(2, *shape))
    starts = random.random(shape) < [[0], [1 / model.window]]  # The first row is one document, and the second several.
    batch = MicroBatch(tokens, starts, targets)
    inputs = [torch.from_numpy(array) for array in batch]
    ours = assemble(model, weight_of)
    expected = _by_kind(ours, ours(*inputs[:2], State.zeros(model, 2), inputs[2]).loss)
    for attention in softmax.choices(job.device, model.softcap):
        row = Row("the rival's gradients", f"{attention.name}{', soft cap' if model.softcap else ''}")
        try:
            rival = Rival(model, weight_of, job.device).to(dtype)
            actual = _by_kind(rival, rival(batch, attention))
            error, kind = max((relative_error(actual[kind], expected[kind]), kind) for kind in expected)
            note = f"the worst of the loss and {len(expected) - 1} kinds of weight is {kind}"
            yield row._replace(error=error, tolerance=3 * TOLERANCE[dtype], note=note)
        except Exception as failure:
            yield row._replace(failure=explain(failure))


def gradients(job: Job) -> Iterator[Row]:
    prepare(job)
    head_dim = 64 if job.device == "cuda" else 16
    dtype = torch.bfloat16 if job.device == "cuda" else torch.float32
    heads = [f"model.hidden_size={4 * head_dim}", "model.num_attention_heads=4", "model.num_key_value_heads=2"]
    for softcap in ("null", "5"):
        overrides = [*ANY_DATA, *toy_model(RECIPE, head_dim), *heads, "model.moda.depth_kv_heads=2"]
        yield from _rows(job, load_config(RECIPE, [*overrides, f"model.moda.softcap={softcap}"]).model, dtype)
