"""ZeRO-3's gathers of weights, and the copies that keep most of them inside a node, or make them needless.

DeepSpeed still decides what to fetch, and when. But its own gather either runs Python for each weight times each rank,
or takes a collective for each weight, however small. Here a fetch is one collective, whatever the number of ranks.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import comm
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor

from longcarry.launch.runtime.ranks import Ranks

# Waits for a gather. Yields each weight with its values, which are flat and still have the partitions' padding.
type Arrival = Callable[[], Iterable[tuple[Any, Tensor]]]


class Gathers:
    """A weight is first gathered from all ranks. With `ranks_per_copy`, each group of so many then keeps a copy of it.

    That is hpZ: until the copy is forgotten, the weight is gathered inside the group. A group of one gathers nothing.
    """

    def __init__(self, ranks: Ranks, ranks_per_copy: int | None) -> None:
        self._ranks_per_copy = ranks_per_copy
        self._shards: dict[Any, Tensor] = {}  # this rank's part of each weight's copy
        self._group: Any = None
        if ranks_per_copy and ranks_per_copy > 1:
            self._group, _ = dist.new_subgroups(ranks_per_copy, timeout=ranks.watchdog.collectives_timeout)

    def start(self, weights: Iterable[Any], quantize: bool = False) -> "Fetch":
        """Takes the place of DeepSpeed's `all_gather_coalesced`, whose `quantize` our config leaves off."""
        partitions = {}
        shards = {}
        for weight in sorted(weights, key=lambda weight: weight.ds_id):  # all ranks need the same order
            weight.ds_status = ZeroParamStatus.INFLIGHT
            if weight in self._shards:
                shards[weight] = self._shards[weight]
            else:
                partitions[weight] = weight.ds_tensor
        arrivals = []
        if partitions:
            arrivals.append(_start_gather(partitions, dist.group.WORLD))
        if shards:
            arrivals.append(_start_gather(shards, self._group) if self._group else shards.items)
        return Fetch(arrivals, self._receive)

    def _receive(self, weight: Any, values: Tensor) -> None:
        weight.data = values[: weight.ds_numel].view(weight.ds_shape)
        weight.ds_status = ZeroParamStatus.AVAILABLE
        if self._ranks_per_copy and weight not in self._shards:
            self._shards[weight] = self._own_shard(values)

    def _own_shard(self, values: Tensor) -> Tensor:
        if not self._group:
            return values
        return values.view(self._group.size(), -1)[self._group.rank()].clone()

    def forget(self, weights: Iterable[Any]) -> None:
        """Drop these weights' copies. No gather may be under way."""
        for weight in weights:
            self._shards.pop(weight, None)

    def close(self) -> None:
        self._shards.clear()
        if self._group:
            dist.destroy_process_group(self._group)


class Fetch:
    """Gathers that are under way. DeepSpeed calls `wait` once for each of their weights."""

    def __init__(self, arrivals: list[Arrival], receive: Callable[[Any, Tensor], None]) -> None:
        self._arrivals = arrivals
        self._receive = receive

    def wait(self, handle_dependency: bool = True) -> None:
        while self._arrivals:
            arrival = self._arrivals.pop()
            for weight, values in arrival():
                self._receive(weight, values)


def _start_gather(shards: dict[Any, Tensor], group: Any) -> Arrival:
    own = list(shards.values())
    lengths = [len(shard) for shard in own]
    by_rank = own[0].new_empty(group.size(), sum(lengths))
    sent = torch.cat(own, out=by_rank[group.rank()])
    work = comm.allgather_fn(by_rank.flatten(), sent, group=group, async_op=True)

    def arrival() -> Iterator[tuple[Any, Tensor]]:
        work.wait()
        for weight, columns in zip(shards, by_rank.split(lengths, dim=1), strict=True):
            yield weight, columns.contiguous().flatten()

    return arrival
