"""What the engine does only under ZeRO-3.

All the engine's work stays on one CUDA stream, and only the collectives run beside it, on NCCL's own. Torch makes each
of them wait for the work before it, and holds its buffers until the stream has waited for it in turn. So traffic is
hidden behind computation, and yet the host need never wait, and no buffer can be reused too early. DeepSpeed's
`overlap_comm` adds two streams, which it keeps in order by making the host wait.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from deepspeed import utils as zero
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch import Tensor

from longcarry.configs.schema import Config
from longcarry.launch.engine.gathers import Gathers
from longcarry.launch.engine.reductions import Reductions
from longcarry.launch.engine.settings import ranks_per_copy
from longcarry.launch.runtime.ranks import Ranks


class Zero3:
    """Gives DeepSpeed's `optimizer` our gathers and reductions. All ranks must call each method together."""

    def __init__(self, config: Config, optimizer: DeepSpeedZeroOptimizer_Stage3, ranks: Ranks) -> None:
        self._optimizer = optimizer
        self._ranks = ranks
        self._gathers = Gathers(ranks, ranks_per_copy(config, ranks.size))
        if ranks.size > 1:  # a single rank's partitions are the weights themselves
            for weight in optimizer.module.parameters():
                weight.all_gather_coalesced = self._gathers.start
        reductions = Reductions(optimizer, ranks)
        optimizer.reduce_ready_partitions_and_remove_grads = reductions.add
        optimizer.overlapping_partition_gradients_reduce_epilogue = reductions.end_pass

    def before_update(self) -> None:
        self.before_change([weight for weight in self._optimizer.module.parameters() if weight.requires_grad])
        get_accelerator().synchronize()  # under offload, the host is about to read what the passes sent it

    def before_change(self, weights: list[Any]) -> None:
        """Drop all that was gathered from these weights' partitions."""
        self._optimizer.empty_partition_cache()  # first, since it ends the gathers under way, which leave copies
        self._gathers.forget(weights)

    def put(self, weight: Any, slot: str, value: Tensor) -> None:
        """DeepSpeed's setters of whole tensors fail on a size that the ranks do not divide."""
        size = weight.ds_tensor.numel()
        begin = self._ranks.rank * size
        part = value.flatten()[begin : begin + size]
        part = F.pad(part, (0, size - len(part)))
        if slot == "weight":
            zero.safe_set_local_fp32_param(weight, part)
        else:
            zero.safe_set_local_optimizer_state(weight, part, slot)

    def close(self) -> None:
        self._optimizer.empty_partition_cache()
        self._gathers.close()


@contextmanager
def without_waits() -> Iterator[None]:
    """Stop ZeRO-3 from waiting for the device at each layer, and after each backward pass."""
    accelerator = get_accelerator()
    accelerator.resolves_data_dependency = lambda: True
    accelerator.handles_memory_backpressure = lambda: True  # on one stream, freed memory can be reused at once
    try:
        yield
    finally:
        # This uncovers the class's own methods.
        del accelerator.resolves_data_dependency, accelerator.handles_memory_backpressure
