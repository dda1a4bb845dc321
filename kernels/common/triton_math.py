"""Pieces that the Triton kernels share."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(math.log2(math.e))


def dot_block(size: int) -> int:
    """The smallest side of a `tl.dot` operand that holds `size` elements."""
    return max(16, triton.next_power_of_2(size))


def has_warp_groups(tensor: torch.Tensor) -> bool:
    """Whether the tensor's GPU is a Hopper or newer. Triton's interpreter counts as one.

    On such a GPU, matrix products read their operands from shared memory, which saves many registers.
    """
    return not tensor.is_cuda or torch.cuda.get_device_capability(tensor.device) >= (9, 0)


def multiprocessors(tensor: torch.Tensor) -> int:
    """Triton's interpreter counts as two, so that its programs take several tiles too."""
    return torch.cuda.get_device_properties(tensor.device).multi_processor_count if tensor.is_cuda else 2


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: int | None) -> None:
    """Launch a kernel on the GPU of its first argument. By itself, Triton would take the current GPU."""
    first = arguments[0]
    with torch.cuda.device_of(first.base if isinstance(first, TensorDescriptor) else first):
        kernel[grid](*arguments, enable_fp_fusion=True, **options)


@triton.jit
def exp(x: tl.tensor, FACTOR: tl.constexpr = 1) -> tl.tensor:
    """exp(FACTOR × x). Results below 1e-38 become 0, whereas `tl.exp` spends three more instructions on them."""
    return tl.exp2(x * (FACTOR * LOG2_E))


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x for a positive x, within 3e-7. A division spends five more instructions on very large and small x."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """This is built from `exp`, because Triton's interpreter does not have libdevice's tanh."""
    return 2 * reciprocal(1 + exp(x, -2)) - 1


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b in fp32. Operands in fp32 keep their accuracy, whereas Triton's default would round them to TF32."""
    return tl.dot(a, b, input_precision="ieee")
