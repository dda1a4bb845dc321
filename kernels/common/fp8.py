"""Matrix products in fp8. A CPU rounds as a GPU does, and multiplies in fp32.

All units are powers of two, which round alike however the tokens are grouped into micro-batches. The casts are plain
PyTorch, which the compiler fuses into whatever produces their inputs.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

VALUES = torch.float8_e4m3fn  # for weights and activations
GRADIENTS = torch.float8_e5m2  # one bit less precise, but its normal numbers span 2^30 instead of 2^15
MULTIPLE = 16  # The library needs each side of a weight to be a multiple of this.


def unit_for(limit: Tensor, dtype: torch.dtype) -> Tensor:
    """The least power of two in whose multiples `dtype` reaches `limit`."""
    return (limit.float().clamp(min=1e-20) / torch.finfo(dtype).max).log2().ceil().exp2()


def rounded(x: Tensor, unit: Tensor, dtype: torch.dtype) -> Tensor:
    largest = torch.finfo(dtype).max
    return (x.float() / unit).clamp(-largest, largest).to(dtype)


class Scaled(NamedTuple):
    """The matrix `values × unit`."""

    values: Tensor
    unit: Tensor  # fp32: one number, or one for each row

    @classmethod
    def of(cls, x: Tensor) -> Self:
        unit = unit_for(x.abs().amax(1).amax(), VALUES)
        return cls(rounded(x, unit, VALUES), unit)

    @classmethod
    def by_row(cls, x: Tensor) -> Self:
        """A forward pass gives each token a unit of its own, or other tokens would change its logits."""
        unit = unit_for(x.abs().amax(1, keepdim=True), VALUES)
        return cls(rounded(x, unit, VALUES), unit)

    def transposed(self) -> "Scaled":
        """A copy, since tensor cores read fp8 only along the dimension that is summed."""
        return Scaled(self.values.T.contiguous(), self.unit)


def product(left: Scaled, right: Scaled, dtype: torch.dtype) -> Tensor:
    """left × rightᵀ. Each has one unit."""
    if left.values.is_cpu:
        return (left.values.float() @ right.values.float().T * left.unit * right.unit).to(dtype)
    # The tensor cores' own sums have few bits, which suffices in the forward pass only.
    is_forward = left.values.dtype == VALUES
    units = (left.unit, right.unit)
    return torch._scaled_mm(left.values, right.values.T, *units, out_dtype=dtype, use_fast_accum=is_forward)


def product_in_row_units(left: Scaled, right: Scaled, dtype: torch.dtype) -> Tensor:
    """left × rightᵀ / left.unit. The next kernel applies the rows' units for free; the library would be slower."""
    return product(Scaled(left.values, torch.ones_like(right.unit)), right, dtype)
