"""The H100 that every price assumes. These are estimates of what good kernels reach, and none was measured here."""

import math

# Matrix products in FLOP/s, by the bytes in an operand's element: fp8, bf16, and fp32, which has no tensor cores.
LIBRARY_PRODUCTS = {1: 1400e12, 2: 700e12, 4: 60e12}
TRITON_PRODUCTS = {1: 1200e12, 2: 600e12, 4: 60e12}
SOFTMAX_ATTENTION = 280e12  # FLOP/s, on the keys that are really attended
MEMORY = 2.8e12  # bytes a second
LAUNCH = 2e-6  # the least seconds that any kernel takes

# The host's side, in bytes a second for each GPU.
HOST_LINK = 25e9  # copies between the GPU and pinned memory
PINNING = 2e9
HOST_MEMORY = 20e9
HOST_PASS = 0.15  # the seconds that the host takes to launch a pass without a CUDA graph

DOCUMENT = 1024  # the tokens of each document, unless another length is stated


def kernel_seconds(traffic: float, flops: float = 0.0, rate: float = math.inf, launches: int = 1) -> float:
    """The longest of its matrix products, its memory traffic in bytes, and its launches."""
    return max(flops / rate, traffic / MEMORY, launches * LAUNCH)
