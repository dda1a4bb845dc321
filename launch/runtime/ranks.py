"""The process group, and the few collectives that the trainer itself needs."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.launch.monitoring.throughput import keep_freed_memory
from longcarry.launch.runtime.console import say
from longcarry.launch.runtime.environment import node_name
from longcarry.launch.runtime.gpus import cuda_fault
from longcarry.launch.runtime.watchdog import Watchdog


class Ranks(NamedTuple):
    rank: int
    size: int
    device: torch.device
    store: dist.Store
    watchdog: Watchdog

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def beat(self) -> None:
        self.watchdog.beat()

    def say(self, line: str) -> None:
        if self.is_first:
            say(line)

    def all_reduce_sum(self, value: Tensor | np.ndarray | float | list[float]) -> Tensor:
        return self._all_reduce(value, dist.ReduceOp.SUM)

    def _all_reduce(self, value: Tensor | np.ndarray | float | list[float], op: Any) -> Tensor:
        """The sum over all ranks, in fp64. It stays on the device, so the host does not wait for it."""
        total = torch.as_tensor(value, dtype=torch.float64).to(self.device, non_blocking=True, copy=True)
        dist.all_reduce(total, op)
        self.watchdog.beat()
        return total

    def all_reduce_max(self, value: Tensor | float | list[float]) -> Tensor:
        return self._all_reduce(value, dist.ReduceOp.MAX)

    def upload(self, array: np.ndarray | Tensor) -> Tensor:
        """Through pinned memory, so that the host does not wait for the work that is already queued."""
        self.watchdog.beat()
        if isinstance(array, Tensor):
            return array.to(self.device)
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def broadcast(self, owner: int, value: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The owner's value, on every rank's device."""
        shared = torch.empty(tuple(shape), dtype=dtype, device=self.device)
        if value is not None and owner == self.rank:
            shared.copy_(value)
        dist.broadcast(shared, owner)
        return shared

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def by_place[T](self, value: T) -> dict[str, T]:
        """As `gather`, under names that tell a user where each rank runs."""
        return dict(self.gather((f"rank {self.rank} ({node_name()})", value)))

    def on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Only the first rank calls `function`. Every rank gets its result, or its `UserError`."""
        outcome: list[Any] = [None]
        try:
            outcome = [function() if self.is_first else None]
        except UserError as error:
            outcome = [error]
        dist.broadcast_object_list(outcome)
        self.watchdog.beat()
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def wait(self) -> None:
        self.all_reduce_sum(0).item()


@contextmanager
def join(watchdog: Watchdog, chatter: bool = False) -> Iterator[Ranks]:
    """Join the ranks that `launch.environment` has found."""
    if chatter:
        for log in (deepspeed.logger, *deepspeed.logger.handlers):
            log.setLevel(logging.INFO)
    # Long enough that the watchdog, which shows stacks, comes first.
    patience = timedelta(seconds=2 * watchdog.hang_seconds + 60)
    store, rank, size = _meet(patience)
    _require_the_gpus_given(store, rank, size)
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        # DeepSpeed would spend a minute compiling this for an inference all-reduce that training never calls.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        keep_freed_memory()
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # none: a CUDA build's profiler calls the lack of a GPU an error
    else:
        # With --gpus-per-task=1, every task sees its own GPU as device 0.
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % accelerator.device_count())
        accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    backend = accelerator.communication_backend_name()
    device = torch.device(accelerator.current_device_name())
    bound = device if device.type == "cuda" and size > 1 else None  # as DeepSpeed itself would
    dist.init_process_group(backend, timeout=patience, store=store, rank=rank, world_size=size, device_id=bound)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=chatter, timeout=patience)
    ranks = Ranks(rank, size, device, store, watchdog)
    yield ranks
    # Not after an exception: the other ranks may be inside a collective, and the launcher will end them.
    ranks.wait()
    dist.destroy_process_group()


def _meet(patience: timedelta) -> tuple[dist.Store, int, int]:
    """The job's store, this rank, and the number of ranks."""
    if os.environ["WORLD_SIZE"] == "1":
        return dist.HashStore(), 0, 1  # it needs no port
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    store.set_timeout(patience)
    return dist.PrefixStore("longcarry", store), rank, size


def _require_the_gpus_given(store: dist.Store, rank: int, size: int) -> None:
    """Through the store, since a rank without CUDA can join no collective, and the others would wait for it."""
    keys = [f"cuda-fault/{other}" for other in range(size)]
    own = cuda_fault()
    store.set(keys[rank], own or "")
    faults = sorted({fault.decode() for fault in store.multi_get(keys) if fault})
    if not faults:
        return
    if rank == 0:  # it serves the store, so it leaves last
        store.wait([f"cuda-fault-read/{other}" for other in range(1, size)])
        raise UserError("\n".join(faults))
    store.set(f"cuda-fault-read/{rank}", "")
    raise UserError(own or faults[0])
