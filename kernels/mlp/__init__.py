"""Qwen2's gated MLP, which holds most of a step's arithmetic.

    gate = x W_gateᵀ        up = x W_upᵀ        hidden = gate · sigmoid(gate) · up        out = hidden W_downᵀ

x             [..., D]
W_gate, W_up  [I, D]
W_down        [D, I]

Returns out, shaped and typed as x. No token sees another.

The versions for a GPU keep only `gate` and `hidden`. The backward pass needs sigmoid(gate) · up, and gets it as
hidden / gate. That spares a third of the MLP's activations, and the time to write them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

MLP = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def least_gate(dtype: torch.dtype) -> float:
    """A gate of 0 would leave no trace of `up` in `hidden`, so a smaller one is raised to this: 1e-19 in bf16."""
    return torch.finfo(dtype).tiny ** 0.5


def stacked(W_gate: Tensor, W_up: Tensor) -> Tensor:
    """[2, I, D], for a forward pass.

    The backward passes join the weights by another expression. Otherwise the compiler would keep the copy for them,
    even under ZeRO-3.
    """
    return torch.cat([W_gate[None], W_up[None]])
