"""ZeRO-3's reductions of gradients, each of which travels while the backward pass computes the next one's.

DeepSpeed's own make the stream wait for the collective, and run Python for each weight times each rank.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from deepspeed import comm
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch import Tensor

from longcarry.launch.runtime.ranks import Ranks


class Reduction(NamedTuple):
    weights: list[Any]
    sums: Tensor  # once `work` is done: this rank's partition of each weight's gradient, summed over the ranks
    work: Any


class Reductions:
    """One bucket of gradients fills while the one before it is under way."""

    def __init__(self, optimizer: DeepSpeedZeroOptimizer_Stage3, ranks: Ranks) -> None:
        self._optimizer = optimizer
        self._ranks = ranks
        # A block's gradients all come at once. If a bucket ended among them, the next would have to wait for it.
        self._inside_a_block = {weight for weights in optimizer.leaf_parameters.values() for weight in weights[:-1]}
        self._weights: list[Any] = []
        self._gradients: list[Tensor] = []  # [ranks, length of a partition]
        self._size = 0
        self._under_way: Reduction | None = None

    def add(self, weight: Any) -> None:
        """Take the gradient that this pass has given a weight."""
        if weight.grad is None:
            return
        length = weight.partition_numel()
        gradient = weight.grad.flatten()
        weight.grad = None
        if padding := length * self._ranks.size - weight.ds_numel:
            gradient = F.pad(gradient, (0, padding))
        self._weights.append(weight)
        self._gradients.append(gradient.view(self._ranks.size, length))
        self._size += weight.ds_numel
        if self._size >= self._optimizer.reduce_bucket_size and weight not in self._inside_a_block:
            self._start()

    def end_pass(self) -> None:
        if self._weights:
            self._start()
        self._finish()
        self._optimizer.independent_gradient_partition_epilogue()

    def _start(self) -> None:
        self._finish()
        length = sum(gradient.shape[1] for gradient in self._gradients)
        by_rank = torch.empty(self._ranks.size, length, dtype=torch.float32, device=self._ranks.device)
        torch.cat(self._gradients, dim=1, out=by_rank)
        sums = by_rank[self._ranks.rank]
        work = comm.reduce_scatter_fn(sums, by_rank.flatten(), async_op=True)
        self._under_way = Reduction(self._weights, sums, work)
        self._weights = []
        self._gradients = []
        self._size = 0

    def _finish(self) -> None:
        """Add the ranks' mean to the step's gradient."""
        if self._under_way is None:
            return
        weights, sums, work = self._under_way
        self._under_way = None
        work.wait()
        means = sums.div_(self._ranks.size).split([weight.partition_numel() for weight in weights])
        self._optimizer.partition_grads(weights, means)
