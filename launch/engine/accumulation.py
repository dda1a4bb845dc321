"""Faster gradient accumulation for ZeRO-1 in bf16: add each bf16 gradient straight to its fp32 sum.

For each weight and pass, DeepSpeed's bf16 optimizer zeroes a gradient, adds to it, casts it and adds it again. That
moves 26 bytes a value in four kernels, where one kernel that moves 10 is enough.
"""

from functools import partial

from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import Tensor
from torch.utils.hooks import RemovableHandle


def add_gradients_directly(optimizer: BF16_Optimizer) -> list[RemovableHandle]:
    """Returns the hooks. Remove them to free the sums."""
    hooks = []
    for weights, sums in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True):
        for weight, total in zip(weights, sums, strict=True):
            hooks.append(weight.register_post_accumulate_grad_hook(partial(_add, total.view(weight.shape))))
    return hooks


def _add(total: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    total.add_(weight.grad)
    weight.grad = None
