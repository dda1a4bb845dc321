"""The back ends. Each is a full set of implementations that a model can run on."""

import importlib
from functools import partial
from typing import NamedTuple

from longcarry.kernels.depth_attention import DepthAttention
from longcarry.kernels.depth_attention import portable as portable_depth
from longcarry.kernels.linear_attention import LinearAttention
from longcarry.kernels.linear_attention import portable as portable_linear
from longcarry.kernels.loss import Loss, TokenScores
from longcarry.kernels.loss import portable as portable_loss
from longcarry.kernels.mlp import MLP
from longcarry.kernels.mlp import fp8 as portable_fp8_mlp
from longcarry.kernels.mlp import portable as portable_mlp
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
    mlp: MLP
    token_scores: TokenScores
    fp8_mlp: MLP
    fp8_loss: Loss

    def in_fp8(self) -> "Kernels":
        return self._replace(mlp=self.fp8_mlp, loss=self.fp8_loss)


PORTABLE = Kernels(
    gated_scan=portable_scan.gated_scan,
    linear_attention=portable_linear.linear_attention,
    depth_attention=portable_depth.depth_attention,
    window_attention=portable_window.window_attention,
    loss=portable_loss.linear_cross_entropy,
    rms_norm=portable_tokenwise.rms_norm,
    swiglu=portable_tokenwise.swiglu,
    mlp=portable_mlp.mlp,
    token_scores=portable_loss.token_scores,
    fp8_mlp=portable_fp8_mlp.mlp,
    fp8_loss=partial(portable_loss.linear_cross_entropy, fp8=True),
)


def reference_kernels() -> Kernels:
    """The plain versions, against which the others are tested. They are far too slow to train on."""
    from longcarry.kernels.depth_attention.reference import depth_attention
    from longcarry.kernels.linear_attention.reference import linear_attention
    from longcarry.kernels.loss.reference import linear_cross_entropy, token_scores
    from longcarry.kernels.mlp.reference import mlp
    from longcarry.kernels.scan.reference import gated_scan
    from longcarry.kernels.tokenwise.reference import rms_norm, swiglu
    from longcarry.kernels.window_attention.reference import window_attention

    return Kernels(
        gated_scan=gated_scan,
        linear_attention=linear_attention,
        depth_attention=depth_attention,
        window_attention=window_attention,
        loss=linear_cross_entropy,
        rms_norm=rms_norm,
        swiglu=swiglu,
        mlp=mlp,
        token_scores=token_scores,
        fp8_mlp=mlp,
        fp8_loss=linear_cross_entropy,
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


def triton_kernels() -> Kernels:
    """The kernels for a GPU. For some operations a run lets the device choose among `kernels.candidates` instead.

    On a CPU they run under Triton's interpreter, which needs TRITON_INTERPRET=1 before the first call of this function.
    """
    from longcarry.kernels.depth_attention.fused import depth_attention
    from longcarry.kernels.linear_attention.fused import linear_attention
    from longcarry.kernels.loss.fused import linear_cross_entropy, token_scores
    from longcarry.kernels.mlp.fused import fp8_mlp, mlp
    from longcarry.kernels.scan.fused import gated_scan
    from longcarry.kernels.window_attention.fused import window_attention

    return PORTABLE._replace(
        gated_scan=gated_scan,
        linear_attention=linear_attention,
        depth_attention=depth_attention,
        window_attention=window_attention,
        loss=linear_cross_entropy,
        mlp=mlp,
        token_scores=token_scores,
        fp8_mlp=fp8_mlp,
        fp8_loss=partial(linear_cross_entropy, fp8=True),
    )
