"""The time and memory of a call, and the two rates that bound every call on this machine."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import metadata
from itertools import accumulate
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.speed.job import Job
from benchmarks.speed.table import COPY, MACHINE, PRODUCT, Row
from longcarry.kernels.candidates import gpu_seconds

LIBRARIES = ("torch", "triton", "deepspeed", "transformers", "fla-core", "liger-kernel")


def wall_seconds(function: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    began = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - began


def seconds_of(function: Callable[[], object], job: Job, repeats: int = 3) -> float:
    """The median time of a call. `function` must have been called before, to warm it up."""
    if job.device == "cuda":
        return gpu_seconds(function, 7 * repeats)
    return median(wall_seconds(function, job.device) for _ in range(1 if job.toy else repeats))


def memory_of(function: Callable[[], object], job: Job) -> int:
    """The most bytes of tensors that the call holds at once, beyond those that were there before."""
    if job.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return max(accumulate(changes, initial=0))


def _versions() -> str:
    """The versions of those LIBRARIES that are installed."""
    versions = []
    for library in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    return ", ".join(versions)


def floors(job: Job) -> Iterator[Row]:
    """Describe the machine, and measure its roofline: the rates of one large matrix product and one large copy."""
    on_gpu = job.device == "cuda"
    dtype = torch.bfloat16 if on_gpu else torch.float32
    side = 8192 if on_gpu else 2048  # Of the matrices.
    size = 2**30 if on_gpu else 2**26  # Of the copy, in elements.
    if job.toy:
        side //= 8
        size //= 64
    name = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    warning = "TOY SIZES, so the times mean nothing; " if job.toy else ""
    yield Row(MACHINE, name, note=warning + _versions())

    def best(function: Callable[[], object]) -> float:
        function()
        return min(seconds_of(function, job) for _ in range(3))

    a, b, out = torch.randn(3, side, side, dtype=dtype, device=job.device)
    seconds = best(lambda: torch.mm(a, b, out=out))
    flops = 2 * side**3
    yield Row(MACHINE, PRODUCT, seconds, flops=flops, note=f"{flops / seconds / 1e9:,.0f} GFLOP/s in {dtype}")
    both = torch.ones(2, size, dtype=dtype, device=job.device)
    original, copy = both
    seconds = best(lambda: copy.copy_(original))
    yield Row(MACHINE, COPY, seconds, traffic=both.nbytes, note=f"{both.nbytes / seconds / 1e9:,.0f} GB/s")
