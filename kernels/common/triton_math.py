"""Pieces that the Triton kernels share."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))


def dot_block(size: int) -> int:
    """The smallest side of a `tl.dot` operand that holds `size` elements."""
    return max(16, triton.next_power_of_2(size))


def has_warp_groups(tensor: torch.Tensor) -> bool:
    """From Hopper on, matrix products read their operands from shared memory, which spares many registers."""
    return not tensor.is_cuda or torch.cuda.get_device_capability(tensor.device) >= (9, 0)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int | None) -> None:
    """On the first argument's GPU; left to itself, Triton takes the current one."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, enable_fp_fusion=True, **options)


@triton.jit
def exp(x: tl.tensor, FACTOR: tl.constexpr = 1) -> tl.tensor:
    """Of FACTOR × x. `tl.exp` spends three more instructions on results below 1e-38, which are 0 here."""
    return tl.exp2(x * (FACTOR * LOG2_E))


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Of a positive x, within 3e-7. A division spends five more instructions on the ends of the range."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The interpreter has no libdevice.
    return 2 * reciprocal(1 + exp(x, -2)) - 1


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """An fp32 result. fp32 operands keep their accuracy; Triton's default would round them to 10 bits."""
    return tl.dot(a, b, input_precision="ieee")
