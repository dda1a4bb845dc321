"""The gradient's way under ZeRO-1 in bf16: each rank sums its own in fp32, and the ranks reduce them once a step.

For each weight and pass, DeepSpeed's bf16 optimizer zeroes a gradient, adds to it, casts it and adds it again. That
moves 26 bytes a value in four kernels, where one kernel that moves 10 is enough.

Each flat buffer is reduce-scattered in place as soon as the step's last backward pass has completed it. The buffers
always go in the same order, so ranks that send early and ranks that send after their passes still agree.
"""

import math
from collections.abc import Collection
from functools import partial

from deepspeed import comm
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import Tensor
from torch.distributed import Work

from longcarry.launch.runtime.ranks import Ranks


class GradientSums:
    def __init__(self, zero: BF16_Optimizer, spacers: Collection[Tensor], ranks: Ranks) -> None:
        self._ranks = ranks
        self._sums = zero.fp32_groups_gradients_flat
        self._partitions = zero.fp32_groups_gradient_flat_partition
        self._passes_left = math.inf  # after the present one
        self._awaited: list[set[int]] = []  # in the last pass, each buffer's weights that have yet to get a gradient
        self._sent: list[Work] = []
        self._is_spoilt = False
        self._members: list[set[int]] = []
        self._hooks = []
        unused = set(map(id, spacers))
        for buffer, (weights, sums) in enumerate(zip(zero.bf16_groups, zero.fp32_groups_gradients, strict=True)):
            self._members.append(set(map(id, weights)) - unused)
            for weight, total in zip(weights, sums, strict=True):
                add = partial(self._add, buffer, total.view(weight.shape))
                self._hooks.append(weight.register_post_accumulate_grad_hook(add))

    def close(self) -> None:
        """Remove the hooks, which frees the sums."""
        for hook in self._hooks:
            hook.remove()

    def expect_passes(self, count: int) -> None:
        self._passes_left = count

    def begin_pass(self) -> None:
        self._passes_left -= 1
        if self._passes_left == 0 and self._ranks.size > 1:
            self._awaited = [set(members) for members in self._members]

    def _add(self, buffer: int, total: Tensor, weight: Tensor) -> None:
        if buffer < len(self._sent):
            raise RuntimeError("a weight got a gradient after its sum was sent; a reentrant checkpoint can cause that")
        assert weight.grad is not None
        total.add_(weight.grad)
        weight.grad = None
        if self._awaited:
            self._awaited[buffer].discard(id(weight))
            while len(self._sent) < len(self._sums) and not self._awaited[len(self._sent)]:
                self._send_next()

    def send_all(self) -> None:
        while len(self._sent) < len(self._sums) and self._ranks.size > 1:
            self._send_next()

    def _send_next(self) -> None:
        buffer = len(self._sent)
        self._sent.append(comm.reduce_scatter_fn(self._partitions[buffer], self._sums[buffer], async_op=True))

    def spoil(self) -> None:
        self._is_spoilt = True

    def finish(self) -> None:
        """Leave the ranks' mean in each rank's partition of the sums, and be ready for the next step."""
        self.send_all()
        for work, partition in zip(self._sent, self._partitions, strict=False):  # a single rank sends nothing
            work.wait()
            partition.div_(self._ranks.size)
        if self._is_spoilt:
            self._partitions[0].fill_(math.nan)
        self._passes_left = math.inf
        self._awaited = []
        self._sent = []
        self._is_spoilt = False
