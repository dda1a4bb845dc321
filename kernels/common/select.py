"""Zeroing by selection. A reset must not multiply by zero, because that would keep a NaN."""

from typing import Any

import torch
from torch import Tensor

INTEGER_OF_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
MIN_ELEMENTS = 2**16  # For a smaller tensor, calling an autograd function costs more than it saves.


class _BitwiseAnd(torch.autograd.Function):
    """Keeps x where `bits` is all ones, and gives zero where it is zero. The gradient is masked in the same way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bits: Tensor) -> Tensor:
        ctx.save_for_backward(bits)
        return (x.view(bits.dtype) & bits).view(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (bits,) = ctx.saved_tensors
        return _BitwiseAnd.apply(grad, bits), None


def zero_where(mask: Tensor, x: Tensor) -> Tensor:
    """The same as `x.masked_fill(mask, 0)`, for a mask that broadcasts.

    On a CPU, `masked_fill` takes such a mask one element at a time, whereas a bitwise AND is vectorised.
    """
    if torch.compiler.is_compiling() or not x.is_cpu or x.numel() < MIN_ELEMENTS:
        return x.masked_fill(mask, 0)
    bits = mask.to(INTEGER_OF_SIZE[x.element_size()]) - 1  # This is 0 where masked, and elsewhere -1, or all ones.
    return _BitwiseAnd.apply(x, bits)
