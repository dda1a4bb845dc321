"""This process's place among the ranks, and the few collectives that the trainer itself needs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.launch.runtime.console import say
from longcarry.launch.runtime.environment import node_name
from longcarry.launch.runtime.watchdog import Watchdog

type Numbers = Tensor | np.ndarray | float | list[float]


class Ranks(NamedTuple):
    """`engine.process_group.join` makes it. All ranks must call a collective together."""

    rank: int
    size: int
    device: torch.device
    store: dist.Store
    watchdog: Watchdog

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def beat(self) -> None:
        """Tell the watchdog that this rank is making progress."""
        self.watchdog.beat()

    def say(self, line: str) -> None:
        """Print a line once for the whole job."""
        if self.is_first:
            say(line)

    def all_reduce_sum(self, value: Numbers) -> Tensor:
        return self._all_reduce(value, dist.ReduceOp.SUM)

    def all_reduce_max(self, value: Numbers) -> Tensor:
        return self._all_reduce(value, dist.ReduceOp.MAX)

    def _all_reduce(self, value: Numbers, op: Any) -> Tensor:
        """The result is in fp64 and stays on the device, so the host does not wait for it."""
        result = torch.as_tensor(value, dtype=torch.float64).to(self.device, non_blocking=True, copy=True)
        dist.all_reduce(result, op)
        self.beat()
        return result

    def upload(self, array: np.ndarray | Tensor) -> Tensor:
        """Copy to the device through pinned memory, so that the host does not wait for the work already queued."""
        self.beat()
        if isinstance(array, Tensor):
            return array.to(self.device)
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=True)

    def broadcast(self, owner: int, value: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns the value of the rank `owner`, on every rank's device."""
        shared = torch.empty(tuple(shape), dtype=dtype, device=self.device)
        if value is not None and owner == self.rank:
            shared.copy_(value)
        dist.broadcast(shared, owner)
        return shared

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, on every rank."""
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def by_place[T](self, value: T) -> dict[str, T]:
        """Like `gather`, with keys such as "rank 3 (node17)" that tell a user where each rank runs."""
        return dict(self.gather((f"rank {self.rank} ({node_name()})", value)))

    def on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Only the first rank calls `function`. Every rank gets its result, or its `UserError`."""
        outcome: list[Any] = [None]
        if self.is_first:
            try:
                outcome = [function()]
            except UserError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        self.beat()
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def wait(self) -> None:
        """A barrier: return once every rank has got here."""
        self.all_reduce_sum(0).item()
