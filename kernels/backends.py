"""The back ends. Each is a full set of implementations that a model can run on."""

import importlib
from typing import NamedTuple

from longcarry.kernels.depth_attention import DepthAttention
from longcarry.kernels.depth_attention import portable as portable_depth
from longcarry.kernels.linear_attention import LinearAttention
from longcarry.kernels.linear_attention import portable as portable_linear
from longcarry.kernels.loss import Loss
from longcarry.kernels.loss import portable as portable_loss
from longcarry.kernels.scan import GatedScan
from longcarry.kernels.scan import portable as portable_scan
from longcarry.kernels.tokenwise import RMSNorm, SwiGLU
from longcarry.kernels.tokenwise import portable as portable_tokenwise
from longcarry.kernels.window_attention import WindowAttention
from longcarry.kernels.window_attention import portable as portable_window


class Kernels(NamedTuple):
    """One implementation of each operation. The `__init__.py` of an operation's folder states its contract."""

    gated_scan: GatedScan
    linear_attention: LinearAttention
    depth_attention: DepthAttention
    window_attention: WindowAttention
    loss: Loss
    rms_norm: RMSNorm
    swiglu: SwiGLU


PORTABLE = Kernels(
    gated_scan=portable_scan.gated_scan,
    linear_attention=portable_linear.linear_attention,
    depth_attention=portable_depth.depth_attention,
    window_attention=portable_window.window_attention,
    loss=portable_loss.linear_cross_entropy,
    rms_norm=portable_tokenwise.rms_norm,
    swiglu=portable_tokenwise.swiglu,
)


def reference_kernels() -> Kernels:
    """The plain versions, against which the others are tested. They are far too slow to train on."""
    from longcarry.kernels.depth_attention.reference import depth_attention
    from longcarry.kernels.linear_attention.reference import linear_attention
    from longcarry.kernels.loss.reference import linear_cross_entropy
    from longcarry.kernels.scan.reference import gated_scan
    from longcarry.kernels.tokenwise.reference import rms_norm, swiglu
    from longcarry.kernels.window_attention.reference import window_attention

    return Kernels(
        gated_scan, linear_attention, depth_attention, window_attention, linear_cross_entropy, rms_norm, swiglu
    )


def numba_fault() -> str | None:
    """Why Numba cannot be imported, or None if it can. It is optional, and comes with the extra `cpu`."""
    try:
        importlib.import_module("numba")
    except ImportError as error:
        return str(error)
    return None


def numba_kernels() -> Kernels:
    """The kernels for a CPU. The first call takes a few seconds, because Numba compiles them."""
    from longcarry.kernels.tokenwise.numba_cpu import rms_norm, swiglu
    from longcarry.kernels.window_attention.numba_cpu import window_attention

    return PORTABLE._replace(window_attention=window_attention, rms_norm=rms_norm, swiglu=swiglu)


def triton_kernels(device_type: str) -> Kernels:
    """The kernels for a GPU.

    On a CPU they run under Triton's interpreter, which needs TRITON_INTERPRET=1 before the first call of this function.
    Window attention then stays portable, because FlexAttention has no backward pass on a CPU.
    """
    from longcarry.kernels.depth_attention.fused import depth_attention
    from longcarry.kernels.linear_attention.fused import linear_attention
    from longcarry.kernels.loss.fused import linear_cross_entropy
    from longcarry.kernels.scan.fused import gated_scan

    kernels = PORTABLE._replace(
        gated_scan=gated_scan,
        linear_attention=linear_attention,
        depth_attention=depth_attention,
        loss=linear_cross_entropy,
    )
    if device_type != "cuda":
        return kernels
    from longcarry.kernels.window_attention.fused import window_attention

    return kernels._replace(window_attention=window_attention)
