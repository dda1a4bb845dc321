"""The MLP with the products of W_gate and W_up in fp8, forward and backward. That is two thirds of its arithmetic.

W_down's products stay as they are. Their input has the MLP's outliers, and is so wide that a pass to scale it would
cost nearly all that fp8 saves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longcarry.kernels.common.fp8 import GRADIENTS, Scaled, product, product_in_row_units, rounded, unit_for
from longcarry.kernels.mlp import library, stacked

STEEPEST_SILU = 1.1


class Halves(NamedTuple):
    """The two steps that a back end can fuse with their matrix products."""

    gate_and_hidden: Callable[[Scaled, Scaled, torch.dtype], list[Tensor]]
    gate_and_up_gradients: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], list[Tensor]]


def _gate_and_hidden(x: Scaled, W_both: Scaled, dtype: torch.dtype) -> list[Tensor]:
    gate, up = (product_in_row_units(x, W_both, dtype) * x.unit).chunk(2, 1)
    gate = gate.to(dtype)
    return [gate, library.hidden_of(gate, up)]


def _gate_and_up_gradients(d_out: Tensor, W_down: Tensor, gate: Tensor, hidden: Tensor, unit: Tensor) -> list[Tensor]:
    """Both gradients side by side, in multiples of `unit`, and then the transpose of that."""
    gradients = library.gate_and_up_gradients(d_out @ W_down, gate, hidden)
    d_both = torch.cat([rounded(gradient, unit, GRADIENTS) for gradient in gradients], 1)
    return [d_both, d_both.T.contiguous()]


def _longest(matrix: Tensor, dim: int) -> Tensor:
    return torch.linalg.vector_norm(matrix, dim=dim, dtype=torch.float32).amax()


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, W_gate: Tensor, W_up: Tensor, W_down: Tensor, halves: Halves) -> Tensor:
        W_both = stacked(W_gate, W_up).flatten(0, 1)
        gate, hidden = halves.gate_and_hidden(Scaled.by_row(x), Scaled.of(W_both), x.dtype)
        ctx.save_for_backward(x, W_gate, W_up, W_down, gate, hidden)
        ctx.halves = halves
        return hidden @ W_down.T

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """Each tensor has one unit here, because the weights' gradients sum over the tokens."""
        x, W_gate, W_up, W_down, gate, hidden = ctx.saved_tensors
        W_both = torch.cat([W_gate, W_up])
        # The unit must be known before the gradients are, so it comes from a bound by Cauchy-Schwarz. That may be a
        # million times a typical value, for which the format has room.
        largest_d_hidden = _longest(d_out, 1) * _longest(W_down, 0)
        largest_factor = STEEPEST_SILU * _longest(x, 1) * _longest(W_both, 1)
        unit = unit_for(largest_d_hidden * largest_factor, GRADIENTS)
        d_both, transposed = ctx.halves.gate_and_up_gradients(d_out, W_down, gate, hidden, unit)
        d_x = product(Scaled(d_both, unit), Scaled.of(W_both).transposed(), x.dtype)
        if not any(ctx.needs_input_grad[1:]):
            return d_x, None, None, None, None
        d_W_both = product(Scaled(transposed, unit), Scaled.of(x).transposed(), x.dtype)
        return d_x, *d_W_both.chunk(2), d_out.T @ hidden, None


PORTABLE_HALVES = Halves(_gate_and_hidden, _gate_and_up_gradients)


def mlp(x: Tensor, W_gate: Tensor, W_up: Tensor, W_down: Tensor, halves: Halves = PORTABLE_HALVES) -> Tensor:
    return _MLP.apply(x.flatten(0, -2), W_gate, W_up, W_down, halves).view(x.shape)
