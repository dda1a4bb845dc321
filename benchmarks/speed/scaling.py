"""What ten times the tokens in a chunk cost, at a fixed window: forward and backward, deep in one document."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.speed.job import Job
from benchmarks.speed.measure import memory_of, seconds_of
from benchmarks.speed.table import Row
from benchmarks.speed.workload import overrides_for
from longcarry.configs.load import load_config
from longcarry.kernels.backends import numba_kernels
from longcarry.launch.runtime.allocator import keep_freed_memory
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
from longcarry.model.state import State
from longcarry.model.weights import initialise

CHUNK = 1024
WINDOW = 512


def tenfold(job: Job) -> Iterator[Row]:
    keep_freed_memory()
    overrides = [] if job.toy else [f"model.window={WINDOW}"]
    config = load_config("small", overrides_for(job, "small", *overrides))
    model = config.model
    chunk = config.data.chunk if job.toy else CHUNK
    decoder = initialise(Decoder(model, Execution(numba_kernels())), config.seed)
    for weight in decoder.parameters():
        weight.grad = torch.zeros_like(weight)  # Allocating these now leaves only activations to be counted.
    state = State.zeros(model, 1)._replace(position=torch.tensor([model.window]))  # Each query sees a full window.

    def passes(tokens: Tensor) -> None:
        decoder(tokens, torch.zeros_like(tokens, dtype=torch.bool), state, tokens.roll(-1)).loss.backward()

    def measured(length: int, repeats: int) -> Row:
        call = partial(passes, torch.randint(model.vocab_size, (1, length)))
        memory = memory_of(call, job)
        what = f"chunk of small, window {model.window}"
        return Row(what, f"{length:,} tokens", seconds_of(call, job, repeats), memory, tokens=length)

    short = measured(chunk, repeats=5)
    yield short
    long = measured(10 * chunk, repeats=2)
    note = f"{long.seconds / short.seconds:.1f}× the time, {long.memory / short.memory:.1f}× the memory"
    yield long._replace(note=note)
