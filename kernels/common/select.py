"""Zero selected, and never multiplied in, so that a reset also clears a NaN."""

from typing import Any

import torch
from torch import Tensor

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
WORTHWHILE = 2**16  # elements


class _Cleared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bits: Tensor) -> Tensor:
        ctx.save_for_backward(bits)
        return (x.view(bits.dtype) & bits).view(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Cleared.apply(grad, *ctx.saved_tensors), None


def zero_where(mask: Tensor, x: Tensor) -> Tensor:
    """`x.masked_fill(mask, 0)` for a mask that broadcasts. A CPU takes that element by element, and this in vectors."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.numel() < WORTHWHILE:
        return x.masked_fill(mask, 0)
    return _Cleared.apply(x, mask.to(BITS[x.element_size()]) - 1)
