"""The MLP on the library's matrix products, keeping no more for the backward pass than the fused version does."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.mlp import least_gate, portable
from longcarry.kernels.tokenwise.portable import swiglu


def _raised(gate: Tensor) -> Tensor:
    least = least_gate(gate.dtype)
    return torch.where(gate.abs() < least, least, gate).float()


def hidden_of(gate: Tensor, up: Tensor) -> Tensor:
    return swiglu(_raised(gate), up).to(gate.dtype)


def gate_and_up_gradients(d_hidden: Tensor, gate: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32."""
    gate = _raised(gate)
    sigmoid = gate.sigmoid()
    d_gate = d_hidden * (hidden / gate + hidden * (1 - sigmoid))
    d_up = d_hidden * gate * sigmoid
    return d_gate, d_up


class _SwiGLUAndDown(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, W_down: Tensor) -> Tensor:
        hidden = hidden_of(gate, up)
        ctx.save_for_backward(gate, hidden, W_down)
        return hidden @ W_down.T

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        gate, hidden, W_down = ctx.saved_tensors
        d_gate, d_up = gate_and_up_gradients(d_out @ W_down, gate, hidden)
        d_W_down = d_out.T @ hidden if ctx.needs_input_grad[2] else None
        return d_gate.to(gate.dtype), d_up.to(gate.dtype), d_W_down


def mlp(x: Tensor, W_gate: Tensor, W_up: Tensor, W_down: Tensor) -> Tensor:
    """Uncompiled, each of the extra operations would be a pass over memory, so the portable version runs instead."""
    if not torch.compiler.is_compiling() or x.dtype.itemsize > 2:
        return portable.mlp(x, W_gate, W_up, W_down)
    tokens = x.flatten(0, -2)
    return _SwiGLUAndDown.apply(F.linear(tokens, W_gate), F.linear(tokens, W_up), W_down).view(x.shape)
