"""The set of implementations that a model runs on."""

from typing import NamedTuple

from longcarry.kernels import tokenwise
from longcarry.kernels.depth_attention import DepthAttention
from longcarry.kernels.depth_attention import portable as portable_depth
from longcarry.kernels.linear_attention import LinearAttention
from longcarry.kernels.linear_attention import portable as portable_linear
from longcarry.kernels.loss import Loss
from longcarry.kernels.loss import portable as portable_loss
from longcarry.kernels.scan import GatedScan
from longcarry.kernels.scan import portable as portable_scan
from longcarry.kernels.window_attention import WindowAttention
from longcarry.kernels.window_attention import portable as portable_window


class Kernels(NamedTuple):
    gated_scan: GatedScan
    linear_attention: LinearAttention
    depth_attention: DepthAttention
    window_attention: WindowAttention
    loss: Loss = portable_loss.linear_cross_entropy
    rms_norm: tokenwise.RMSNorm = tokenwise.rms_norm
    swiglu: tokenwise.SwiGLU = tokenwise.swiglu


PORTABLE = Kernels(
    portable_scan.gated_scan,
    portable_linear.linear_attention,
    portable_depth.depth_attention,
    portable_window.window_attention,
)


def numba_kernels() -> Kernels:
    """For a CPU. They take a few seconds to compile."""
    from longcarry.kernels.tokenwise.numba_cpu import rms_norm, swiglu
    from longcarry.kernels.window_attention.numba_cpu import window_attention

    return PORTABLE._replace(window_attention=window_attention, rms_norm=rms_norm, swiglu=swiglu)


def triton_kernels(device_type: str) -> Kernels:
    """Off a GPU these need TRITON_INTERPRET=1, set before this first call, and window attention stays portable."""
    from longcarry.kernels.depth_attention.fused import depth_attention
    from longcarry.kernels.linear_attention.fused import linear_attention
    from longcarry.kernels.loss.fused import linear_cross_entropy
    from longcarry.kernels.scan.fused import gated_scan

    if device_type != "cuda":
        return Kernels(gated_scan, linear_attention, depth_attention, PORTABLE.window_attention, linear_cross_entropy)
    from longcarry.kernels.window_attention.fused import window_attention

    return Kernels(gated_scan, linear_attention, depth_attention, window_attention, linear_cross_entropy)
