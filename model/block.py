"""What layers and injectors have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longcarry.kernels.backends import PORTABLE, Kernels
from longcarry.kernels.common.compiling import compiled

Statistics = dict[str, Tensor]  # for monitoring: one detached fp32 value a row


class Execution(NamedTuple):
    """How a model runs. None of it changes what the model computes."""

    kernels: Kernels = PORTABLE
    compiled: bool = False
    activation_checkpointing: bool = False


def sample(x: Tensor) -> Tensor:
    """Every 16th token of x [B, T, ...], back from the last: plenty for a statistic, at little cost."""
    return x.detach()[:, (x.shape[1] - 1) % 16 :: 16].float()


def parameter(*shape: int) -> nn.Parameter:
    """A parameter that waits for its values from `model.weights` or from a checkpoint."""
    return nn.Parameter(torch.zeros(shape))


class Block(nn.Module):
    """The unit of compilation, of activation checkpointing, and of ZeRO-3's gathering.

    `compute` is pure and is compiled as one graph. It runs inside `forward`, where the weights are whole.
    """

    compute: Callable[..., Any]

    def __init__(self, execution: Execution) -> None:
        super().__init__()
        self.execution = execution

    def forward(self, *inputs: Any) -> Any:
        compute = compiled(type(self).compute) if self.execution.compiled else type(self).compute
        if self.execution.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(compute, self, *inputs, use_reentrant=False, preserve_rng_state=False)
        return compute(self, *inputs)
