"""The first-order recurrence under the portable scan and the portable linear attention."""

from typing import Any

import torch
from torch import Tensor


def _sweep(keep: Tensor, total: Tensor) -> Tensor:
    """Brent and Kung's scan along dimension 1, in place: linear work in 2 log T vectorised passes."""
    length = total.shape[1]
    strides = [2**level for level in range(length.bit_length() - 1)]
    # Among finite values, a product with 0 is as good as a reset. A GPU's host would have to wait for the answer.
    finite = total.is_cpu and bool((total.sum() + keep.sum()).isfinite())

    def cleared(x: Tensor, factor: Tensor) -> Tensor:
        return x if finite else x.masked_fill(factor == 0, 0)

    def absorb(first: int, stride: int, compose: bool) -> None:
        later, earlier = slice(first, None, 2 * stride), slice(first - stride, length - stride, 2 * stride)
        factor = keep[:, later]
        total[:, later].addcmul_(factor, cleared(total[:, earlier], factor))
        if compose:
            factor.mul_(cleared(keep[:, earlier], factor))

    for stride in strides:
        absorb(2 * stride - 1, stride, compose=True)
    for stride in reversed(strides):
        absorb(3 * stride - 1, stride, compose=False)
    return total


def recurrence(keep: Tensor, add: Tensor, first: Tensor) -> Tensor:
    """s_0 = first and s_{t+1} = keep_t s_t + add_t; returns all T + 1 values of s along dimension 1.

    `add` is [B, T, ...], `keep` broadcasts to it, and `first` is [B, ...]. Where `keep` is 0 the earlier
    value is dropped, even if it is not finite.
    """
    if add.shape[1] == 1:  # decoding, where a custom operator's dispatch costs more than the step
        before = first[:, None]
        return torch.cat([before, torch.addcmul(add, keep, before.masked_fill(keep == 0, 0))], 1)
    return _recurrence(keep, add, first)


@torch.library.custom_op("longcarry::recurrence", mutates_args=())
def _recurrence(keep: Tensor, add: Tensor, first: Tensor) -> Tensor:
    return _sweep(torch.cat([torch.zeros_like(keep[:, :1]), keep], 1), torch.cat([first[:, None], add], 1)).contiguous()


@_recurrence.register_fake
def _(keep: Tensor, add: Tensor, first: Tensor) -> Tensor:
    return add.new_empty(add.shape[0], add.shape[1] + 1, *add.shape[2:])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    keep, states = ctx.saved_tensors
    total = recurrence(keep.flip(1), grad[:, :-1].flip(1), grad[:, -1]).flip(1)
    d_keep = None
    if ctx.needs_input_grad[0]:
        d_keep = (total[:, 1:] * states[:, :-1]).masked_fill(keep == 0, 0).sum_to_size(keep.shape)
    return d_keep, total[:, 1:], total[:, 0]


_recurrence.register_autograd(_backward, setup_context=_save)
