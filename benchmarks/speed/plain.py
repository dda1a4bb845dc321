"""The peer on a CPU, where the rival's kernels do not run: transformers' Qwen2 in a bare loop."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from transformers import Qwen2ForCausalLM

from benchmarks.rival.qwen2 import adamw, qwen2_config
from benchmarks.speed.job import Job
from benchmarks.speed.measure import wall_seconds
from benchmarks.speed.table import Row
from benchmarks.speed.workload import Workload
from longcarry.data.loader.batches import MicroBatch
from longcarry.launch.runtime.allocator import keep_freed_memory, peak_memory
from longcarry.model.weights import first_weights


def _train(work: Workload, rows: int) -> Row:
    """Train with `rows` documents in a micro-batch."""
    config = work.config
    measured = []  # Each step's loss and gradient norm.
    model = Qwen2ForCausalLM(qwen2_config(config.model))
    weight_of = first_weights(config.model, config.seed)
    for name, weight in model.named_parameters():
        weight.data.copy_(weight_of(name.removeprefix("model."), weight.shape))
    optimizer = adamw(model, config.optimizer, config.optimizer.lr)

    def micro_batches(array: np.ndarray) -> tuple[torch.Tensor, ...]:
        """Each document becomes a row of its own, because plain Qwen2 knows nothing of document boundaries."""
        return torch.from_numpy(array).view(-1, work.length).split(rows)

    def step(chunks: list[MicroBatch]) -> None:
        total = 0.0
        for chunk in chunks:
            for tokens, targets in zip(micro_batches(chunk.tokens), micro_batches(chunk.targets), strict=True):
                count = config.data.tokens_per_step
                loss = model(tokens, labels=targets, shift_labels=targets, num_items_in_batch=count).loss
                loss.backward()
                total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        measured.append([total, norm.item()])

    seconds = [wall_seconds(partial(step, chunks), "cpu") for chunks in islice(work.steps(1), config.train.steps)]
    row = work.row(f"transformers' Qwen2, micro-batch {rows}", seconds, peak_memory(torch.device("cpu")), measured[0])
    return row._replace(is_peer=True)


def train(job: Job, recipe: str, *overrides: str) -> Iterator[Row]:
    keep_freed_memory()  # `longcarry train` does this, and a user of the peer could do it too.
    work = Workload.of(job, recipe, *overrides)
    for rows in sorted({1, work.config.data.chunk // work.length}):
        yield _train(work, rows)
