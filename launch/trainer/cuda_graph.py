"""Replay a group's passes from one CUDA graph, since launching their kernels can take as long as running them."""

import time

import torch
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.data.loader.batches import MicroBatch
from longcarry.kernels.backends import PORTABLE
from longcarry.launch.engine.engine import Engine
from longcarry.launch.plan.memory import USABLE
from longcarry.launch.trainer.auto_batch import memory_limit
from longcarry.launch.trainer.dry_step import filler
from longcarry.launch.trainer.passes import GroupPasses, Outcome, take_passes
from longcarry.model.state import State

TOLERANCE = 2e-2  # the same kernels run, but with sinks a GPU sums one gradient in no fixed order


def fastest_passes(engine: Engine, groups: int = 1) -> GroupPasses:
    """Call it after the dry step. A graph computes the same as plain passes, so each rank can choose for itself."""
    if not _can_replay(engine):
        return take_passes
    engine.ranks.say("passes: replayed from a CUDA graph")
    return GraphPasses(groups)


def _can_replay(engine: Engine) -> bool:
    train = engine.config.train
    device = engine.ranks.device
    if device.type != "cuda" or not train.cuda_graph:
        return False
    # A graph repeats only kernels. But unless the engine sums locally, DeepSpeed does work of its own in a pass. A ring
    # has collectives in it, and the portable attention reads values on the host.
    reads_on_host = engine.model.execution.kernels.window_attention is PORTABLE.window_attention
    if not engine.sums_locally or engine.ring or reads_on_host:
        return False
    # A graph keeps its working memory to itself, so updates and evaluations need up to as much again.
    peak = torch.cuda.max_memory_allocated(device)
    working = peak - torch.cuda.memory_allocated(device)
    return peak + working <= USABLE * memory_limit(train.memory_gib, engine.ranks)


class GraphPasses:
    """Takes the place of `take_passes`. It records a graph whenever the number of chunks changes, and checks it.

    All groups of a step have the same number of chunks, so it only ever records in a step's first group.
    """

    def __init__(self, groups: int) -> None:
        self._groups = groups
        self._recording: Recording | None = None
        self._host_keeps_ahead = False  # of the device, even if the last group goes without the graph

    def __call__(
        self, engine: Engine, chunks: list[MicroBatch], state: State, targets: Tensor, is_last: bool = False
    ) -> Outcome:
        if self._recording is None or len(self._recording.chunks) != len(chunks):
            return self._record(engine, chunks, state, targets)
        if is_last and self._host_keeps_ahead and engine.ranks.size > 1:
            return take_passes(engine, chunks, state, targets, is_last)  # only plain passes send gradients early
        return self._recording.replay(engine, chunks, state, targets)

    def _record(self, engine: Engine, chunks: list[MicroBatch], state: State, targets: Tensor) -> Outcome:
        self._recording = None  # this frees its memory for the next one
        expected = _fingerprint(engine, take_passes(engine, chunks, state, targets))
        for total in engine.local_gradients():
            total.zero_()
        self._recording = Recording(engine, len(chunks))
        began = time.perf_counter()
        outcome = self._recording.replay(engine, chunks, state, targets)
        actual = _fingerprint(engine, outcome)  # which waits for the device
        self._host_keeps_ahead = self._recording.host_seconds < self._groups * (time.perf_counter() - began)
        noise = 1e-3 * expected.nanmedian().item()  # what rounding may leave of a gradient that should be 0
        if not torch.allclose(actual, expected, rtol=TOLERANCE, atol=noise, equal_nan=True):
            raise UserError(
                f"on rank {engine.ranks.rank}, a CUDA graph gives other results than the passes that it was recorded "
                "from, so the run would learn from wrong gradients. Run it with train.cuda_graph=false"
            )
        return outcome


def _fingerprint(engine: Engine, outcome: Outcome) -> Tensor:
    """The norm of the losses, of each part of the state, and of each weight's gradient."""
    tensors = [outcome.losses, *outcome.state.tensors().values(), *engine.local_gradients()]
    return torch.stack([tensor.float().norm() for tensor in tensors]).cpu()


class Recording:
    """A graph reads and writes fixed tensors, so its inputs and outputs are copied."""

    def __init__(self, engine: Engine, count: int) -> None:
        """Record on filler, so that the first replay reveals any input that the graph ignores. No kernel runs."""
        self.chunks = [MicroBatch._make(map(engine.ranks.upload, filler(engine))) for _ in range(count)]
        self.state = engine.zero_state()
        self.targets = torch.ones((), device=engine.ranks.device)
        self.graph = torch.cuda.CUDAGraph()
        # Only this thread is held to the rules of recording, because NCCL's watchdog thread keeps calling CUDA.
        with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            began = time.perf_counter()
            self.outcome = take_passes(engine, self.chunks, self.state, self.targets)
            self.host_seconds = time.perf_counter() - began  # what it takes to launch plain passes

    def replay(self, engine: Engine, chunks: list[MicroBatch], state: State, targets: Tensor) -> Outcome:
        for fixed, micro in zip(self.chunks, chunks, strict=True):
            for tensor, array in zip(fixed, micro, strict=True):
                tensor[:] = engine.ranks.upload(array)
        for fixed_part, part in zip(self.state.tensors().values(), state.tensors().values(), strict=True):
            fixed_part.copy_(part)
        self.targets.copy_(targets)
        self.graph.replay()
        state, losses, statistics, names = self.outcome
        return Outcome(state.map(Tensor.clone), losses.clone(), statistics.clone(), names)
