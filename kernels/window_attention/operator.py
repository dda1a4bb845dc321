"""What the portable and the Numba back end share. Each has a backward pass of its own, and is a custom operator.

Both take `first` itself as their mask, and both keep their scores in base 2, because exp2 is faster than exp.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from longcarry.kernels.window_attention import WindowAttention

LOG2_E = math.log2(math.e)


def score_scale(head_dim: int, softcap: float | None) -> float:
    """The factor that turns q·k into the score in base 2 or, under a soft cap, into the argument of its tanh."""
    return head_dim**-0.5 * (LOG2_E if softcap is None else 1 / softcap)


def forward_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Empty tensors for the output and the log-sum-exp."""
    accum_dtype = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=accum_dtype)


def backward_outputs(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    """Empty tensors for the gradients of q, k and v."""
    return [tensor.new_empty(tensor.shape) for tensor in tensors[:3]]


def _mask(first: Tensor, carried: int) -> Tensor:
    return first


def as_operator(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> WindowAttention:
    """Register the two passes as custom operators, which autograd and torch.compile then treat as single steps.

    `backward([q, k, v, d_out, lse, shift], first, softcap)` must return the gradients of q, k and v. The gradient of a
    score is its attention weight times (d_out·v + shift).
    """
    forward_op = torch.library.custom_op(f"longcarry::{name}", forward, mutates_args=())
    backward_op = torch.library.custom_op(f"longcarry::{name}_backward", backward, mutates_args=())

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        q, k, v, first, softcap = inputs
        ctx.save_for_backward(q, k, v, first, *output)
        ctx.softcap = softcap

    def differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, first, out, lse = ctx.saved_tensors
        shift = d_lse - torch.linalg.vecdot(d_out.to(lse.dtype), out.to(lse.dtype))
        d_q, d_k, d_v = backward_op([q, k, v, d_out, lse, shift], first, ctx.softcap)
        return d_q, d_k, d_v, None, None

    def attend(q: Tensor, k: Tensor, v: Tensor, first: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
        # A model holds this function and not the operator itself, because copy.deepcopy fails on a custom operator.
        return forward_op(q, k, v, first, softcap)

    forward_op.register_fake(forward_outputs)
    backward_op.register_fake(backward_outputs)
    forward_op.register_autograd(differentiate, setup_context=save)
    return WindowAttention(_mask, attend)
