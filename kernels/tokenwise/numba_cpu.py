"""The norm and SwiGLU in Numba, each way in one pass over memory, for a run that is not compiled."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from longcarry.kernels.common.numba_math import exp2, in_threads, kernel
from longcarry.kernels.tokenwise import portable

LEAST = 2**16  # elements; fewer do not repay waking the threads
SUMMING = {"contract", "reassoc"}  # so that a sum is taken in vectors

f32 = np.float32


@kernel(fastmath=SUMMING)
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


@kernel(fastmath=SUMMING)
def _norm_backward(x: Any, grad: Any, d_x: Any, weight: Any, eps: float) -> Any:
    d_weight = np.zeros(len(weight))  # in fp64, as it sums over all tokens
    for t in range(len(x)):
        factor, along = _inverse_rms(x[t], eps), f32(0)
        for i in range(len(weight)):
            along += grad[t, i] * weight[i] * x[t, i]
        along *= factor * factor / f32(len(weight))
        for i in range(len(weight)):
            d_x[t, i] = (grad[t, i] * weight[i] - along * x[t, i]) * factor
            d_weight[i] += grad[t, i] * x[t, i] * factor
    return d_weight


@kernel
def _sigmoid(x: Any) -> Any:
    odds = exp2(f32(-1 / np.log(2)) * abs(x))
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
            share = _sigmoid(gate[t, i])
            silu = gate[t, i] * share
            d_gate[t, i], d_up[t, i] = grad[t, i] * up[t, i] * (share + silu * (f32(1) - share)), grad[t, i] * silu


def _over_tokens(function: Any, inputs: list[Tensor], outputs: int, *shared: Any) -> tuple[list[Tensor], list[Any]]:
    """New tensors of the inputs' shape, and what each thread's call returned."""
    made = [x.new_empty(x.shape) for x in inputs[:1] * outputs]
    matrices = (x.detach().contiguous().view(-1, x.shape[-1]).numpy() for x in (*inputs, *made))
    parts = zip(*(np.array_split(matrix, torch.get_num_threads()) for matrix in matrices), strict=True)
    return made, list(in_threads(lambda part: function(*part, *shared), parts))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _over_tokens(_norm, [x], 1, weight.detach().numpy(), eps)[0][0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        (d_x,), d_weights = _over_tokens(_norm_backward, [x, grad], 1, weight.detach().numpy(), ctx.eps)
        return d_x, weight.new_tensor(sum(d_weights)), None


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _over_tokens(_swiglu, [gate, up], 1)[0][0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(_over_tokens(_swiglu_backward, [*ctx.saved_tensors, grad], 2)[0])


def _gains(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and x.dtype == torch.float32 and x.numel() >= LEAST


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _Norm.apply(x, weight, eps) if _gains(x) else portable.rms_norm(x, weight, eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up) if _gains(gate) else portable.swiglu(gate, up)
