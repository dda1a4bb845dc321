"""What the back ends with a backward pass of their own share. Their mask is `first` itself, and their base is 2."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from longcarry.kernels.window_attention import WindowAttention

LOG2_E = math.log2(math.e)


def score_scale(width: int, softcap: float | None) -> float:
    """From q·k to the score in base 2, or to what the cap's tanh takes."""
    return width**-0.5 * (LOG2_E if softcap is None else 1 / softcap)


def forward_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def backward_outputs(given: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in given[:3]]


def as_operator(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> WindowAttention:
    """`backward([q, k, v, d_out, lse, shift], first, softcap)` gives the gradients of q, k and v.

    A score's gradient is its weight times (d_out·v + shift).
    """
    attend = torch.library.custom_op(f"longcarry::{name}", forward, mutates_args=())
    gradients = torch.library.custom_op(f"longcarry::{name}_backward", backward, mutates_args=())

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        *tensors, ctx.softcap = inputs
        ctx.save_for_backward(*tensors, *output)

    def differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, first, out, lse = ctx.saved_tensors
        shift = d_lse - torch.linalg.vecdot(d_out.to(lse.dtype), out.to(lse.dtype))
        return *gradients([q, k, v, d_out, lse, shift], first, ctx.softcap), None, None

    attend.register_fake(forward_outputs)
    gradients.register_fake(backward_outputs)
    attend.register_autograd(differentiate, setup_context=save)
    # In a function, because copy.deepcopy of a model fails on a custom operator.
    return WindowAttention(mask=lambda first, carried: first, attend=lambda *inputs: attend(*inputs))
