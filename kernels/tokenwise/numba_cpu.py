"""RMSNorm and SwiGLU in Numba, for a CPU run that is not compiled. Each pass goes over memory once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from longcarry.kernels.common.numba_math import exp2, in_threads, kernel
from longcarry.kernels.tokenwise import portable

MIN_ELEMENTS = 2**16  # For a smaller tensor, waking the threads costs more than it saves.
REORDER_SUMS = {"contract", "reassoc"}  # With these flags, LLVM may reorder a sum, and so can vectorise it.

f32 = np.float32


@kernel(fastmath=REORDER_SUMS)
def _inverse_rms(x: Any, eps: float) -> Any:
    total = f32(0)
    for i in range(len(x)):
        total += x[i] * x[i]
    return f32(1 / np.sqrt(total / len(x) + eps))


@kernel
def _norm(x: Any, out: Any, weight: Any, eps: float) -> None:
    for t in range(len(x)):
        factor = _inverse_rms(x[t], eps)
        for i in range(len(weight)):
            out[t, i] = x[t, i] * factor * weight[i]


@kernel(fastmath=REORDER_SUMS)
def _norm_backward(x: Any, grad: Any, d_x: Any, weight: Any, eps: float) -> Any:
    """Fill `d_x`, and return these tokens' part of the weight's gradient."""
    d_weight = np.zeros(len(weight))  # It is in fp64, because it sums over all tokens.
    for t in range(len(x)):
        factor = _inverse_rms(x[t], eps)
        along_x = f32(0)  # The norm ignores the length of x, so the gradient loses its component along x.
        for i in range(len(weight)):
            along_x += grad[t, i] * weight[i] * x[t, i]
        along_x *= factor * factor / f32(len(weight))
        for i in range(len(weight)):
            d_x[t, i] = (grad[t, i] * weight[i] - along_x * x[t, i]) * factor
            d_weight[i] += grad[t, i] * x[t, i] * factor
    return d_weight


@kernel
def _sigmoid(x: Any) -> Any:
    odds = exp2(f32(-1 / np.log(2)) * abs(x))  # The exponent is never positive, so this cannot overflow.
    return (odds if x < 0 else f32(1)) / (f32(1) + odds)


@kernel
def _swiglu(gate: Any, up: Any, out: Any) -> None:
    for t in range(len(gate)):
        for i in range(gate.shape[1]):
            out[t, i] = gate[t, i] * _sigmoid(gate[t, i]) * up[t, i]


@kernel
def _swiglu_backward(gate: Any, up: Any, grad: Any, d_gate: Any, d_up: Any) -> None:
    for t in range(len(gate)):
        for i in range(gate.shape[1]):
            sigmoid = _sigmoid(gate[t, i])
            silu = gate[t, i] * sigmoid
            d_out = grad[t, i]
            d_gate[t, i] = d_out * up[t, i] * (sigmoid + silu * (f32(1) - sigmoid))
            d_up[t, i] = d_out * silu


def _over_tokens(function: Any, tensors: list[Tensor], *shared: Any) -> list[Any]:
    """Split the tokens among the threads, and call `function(*its part of each tensor, *shared)` on each thread.

    A tensor that `function` writes must be contiguous. Returns what the calls returned.
    """
    pieces = []
    for tensor in tensors:
        matrix = tensor.detach().contiguous().view(-1, tensor.shape[-1]).numpy()
        pieces.append(np.array_split(matrix, torch.get_num_threads()))
    per_thread = zip(*pieces, strict=True)
    return list(in_threads(lambda arrays: function(*arrays, *shared), per_thread))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        out = x.new_empty(x.shape)
        _over_tokens(_norm, [x, out], weight.detach().numpy(), eps)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        d_x = x.new_empty(x.shape)
        d_weight_parts = _over_tokens(_norm_backward, [x, grad, d_x], weight.detach().numpy(), ctx.eps)
        return d_x, weight.new_tensor(sum(d_weight_parts)), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        out = gate.new_empty(gate.shape)
        _over_tokens(_swiglu, [gate, up, out])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        d_gate = gate.new_empty(gate.shape)
        d_up = gate.new_empty(gate.shape)
        _over_tokens(_swiglu_backward, [gate, up, grad, d_gate, d_up])
        return d_gate, d_up


def _numba_is_faster(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.dtype == torch.float32 and x.numel() >= MIN_ELEMENTS


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _Norm.apply(x, weight, eps) if _numba_is_faster(x) else portable.rms_norm(x, weight, eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up) if _numba_is_faster(gate) else portable.swiglu(gate, up)
