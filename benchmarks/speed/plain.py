"""The peer on a CPU, where the rival's kernels do not run: transformers' Qwen2 in a bare loop."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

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
    """With `rows` documents in a micro-batch."""
    config, measured = work.config, []
    model, weight_of = Qwen2ForCausalLM(qwen2_config(config.model)), first_weights(config.model, config.seed)
    for name, weight in model.named_parameters():
        weight.data.copy_(weight_of(name.removeprefix("model."), weight.shape))
    optimizer = adamw(model, config.optimizer, config.optimizer.lr)

    def step(chunks: list[MicroBatch]) -> None:
        total = 0.0
        for chunk in chunks:
            parts = (torch.from_numpy(x).view(-1, work.length).split(rows) for x in (chunk.tokens, chunk.targets))
            for tokens, targets in zip(*parts, strict=True):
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
    keep_freed_memory()  # as `longcarry train` does, and as the peer's user could
    work = Workload.of(job, recipe, *overrides)
    for rows in sorted({1, work.config.data.chunk // work.length}):
        yield _train(work, rows)
