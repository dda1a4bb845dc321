"""What layers and injectors have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from longcarry.kernels.backends import PORTABLE, Kernels
from longcarry.kernels.common.compiling import compiled_if

Statistics = dict[str, Tensor]  # for monitoring: by name, one detached fp32 value for each row

SAMPLE_STRIDE = 16


class Execution(NamedTuple):
    """How a model runs. None of it changes what the model computes."""

    kernels: Kernels = PORTABLE
    compiled: bool = False
    activation_checkpointing: bool = False


def accum_dtype_of(dtype: torch.dtype) -> torch.dtype:
    """The precision of gates, sums and recurrent state: fp32, or fp64 in a model that has it."""
    return torch.promote_types(dtype, torch.float32)


def sample(x: Tensor) -> Tensor:
    """Every 16th token of x [B, T, ...], including the last. That is plenty for a statistic, and costs little."""
    first = (x.shape[1] - 1) % SAMPLE_STRIDE
    return x.detach()[:, first::SAMPLE_STRIDE].float()


def parameter(*shape: int) -> nn.Parameter:
    """A parameter that gets its values later, from `model.weights` or from a checkpoint."""
    return nn.Parameter(torch.zeros(shape))


class Block(nn.Module):
    """The unit of compilation, of activation checkpointing, and of ZeRO-3's gathering.

    `compute` is pure and is compiled as one graph. It runs inside `forward`, where ZeRO-3 has gathered the weights.
    """

    compute: Callable[..., Any]

    def __init__(self, execution: Execution) -> None:
        super().__init__()
        self.execution = execution

    def forward(self, *inputs: Any) -> Any:
        compute = compiled_if(self.execution.compiled, type(self).compute)
        if self.execution.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(compute, self, *inputs, use_reentrant=False, preserve_rng_state=False)
        return compute(self, *inputs)
