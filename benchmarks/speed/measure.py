"""The time and memory of a call, and the two rates that bound every call on this machine."""

import time
from collections.abc import Callable, Iterator
from importlib import metadata
from itertools import accumulate
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.speed.job import Job
from benchmarks.speed.table import COPY, MACHINE, PRODUCT, Row

LIBRARIES = ("torch", "triton", "deepspeed", "transformers", "fla-core", "liger-kernel")


def wall_seconds(function: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    began = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - began


def _gpu_seconds(function: Callable[[], object]) -> float:
    """The fills empty the GPU's cache, and let the host run ahead, as it does within a step."""
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    filler = torch.empty(2**28, device="cuda")
    for _ in range(16):
        filler.zero_()
    began.record()
    function()
    ended.record()
    ended.synchronize()
    return began.elapsed_time(ended) / 1000


def seconds_of(function: Callable[[], object], job: Job, repeats: int = 3) -> float:
    """The median. `function` must be warm."""
    if job.device == "cuda":
        return median(_gpu_seconds(function) for _ in range(7 * repeats))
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
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def floors(job: Job) -> Iterator[Row]:
    on_gpu = job.device == "cuda"
    dtype, side, size = (torch.bfloat16, 8192, 2**30) if on_gpu else (torch.float32, 2048, 2**26)
    if job.toy:
        side, size = side // 8, size // 64
    name = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    installed = (found for library in LIBRARIES for found in metadata.distributions(name=library))
    versions = ", ".join(dict.fromkeys(f"{found.name} {found.version}" for found in installed))
    yield Row(MACHINE, name, note=f"{'TOY SIZES, so the times mean nothing; ' if job.toy else ''}{versions}")

    def best(function: Callable[[], object]) -> float:
        function()
        return min(seconds_of(function, job) for _ in range(3))

    a, b, out = torch.randn(3, side, side, dtype=dtype, device=job.device)
    seconds, flops = best(lambda: torch.mm(a, b, out=out)), 2 * side**3
    yield Row(MACHINE, PRODUCT, seconds, flops=flops, note=f"{flops / seconds / 1e9:,.0f} GFLOP/s in {dtype}")
    source, target = both = torch.ones(2, size, dtype=dtype, device=job.device)
    seconds = best(lambda: target.copy_(source))
    yield Row(MACHINE, COPY, seconds, traffic=both.nbytes, note=f"{both.nbytes / seconds / 1e9:,.0f} GB/s")
