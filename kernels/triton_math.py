"""Pieces that the Triton kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl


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
def tanh(x: tl.tensor) -> tl.tensor:
    # The interpreter has no libdevice.
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """An fp32 result. fp32 operands keep their accuracy; Triton's default would round them to 10 bits."""
    return tl.dot(a, b, input_precision="ieee")
