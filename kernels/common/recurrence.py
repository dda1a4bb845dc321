"""The first-order linear recurrence on which the portable scan and the portable linear attention are built."""

from typing import Any

import torch
from torch import Tensor


def recurrence(keep: Tensor, add: Tensor, first: Tensor) -> Tensor:
    """With s_0 = first and s_{t+1} = keep_t s_t + add_t, return all T + 1 values of s along dimension 1.

    `add` is [B, T, ...], `keep` broadcasts to it, and `first` is [B, ...]. Where `keep` is 0 the earlier
    value is dropped, even if it is not finite.
    """
    if add.shape[1] == 1:  # In decoding, dispatching a custom operator would cost more than the step itself.
        before = first[:, None]
        after = torch.addcmul(add, keep, before.masked_fill(keep == 0, 0))
        return torch.cat([before, after], 1)
    return _recurrence(keep, add, first)


def _parallel_scan(keep: Tensor, total: Tensor) -> Tensor:
    """Brent and Kung's scan along dimension 1. It overwrites both arguments, and does linear work in 2 log T passes."""
    length = total.shape[1]
    strides = [2**level for level in range(length.bit_length() - 1)]
    # If all values are finite, multiplying by 0 resets the state, and the masks can be skipped. Only a CPU makes this
    # test, because on a GPU the host would have to wait for its answer.
    all_finite = total.is_cpu and bool((total.sum() + keep.sum()).isfinite())

    def cleared(x: Tensor, factor: Tensor) -> Tensor:
        return x if all_finite else x.masked_fill(factor == 0, 0)

    def combine(first: int, stride: int, update_keep: bool) -> None:
        """Fold into every (2 × stride)th position, from `first` on, the position that lies `stride` before it."""
        later = slice(first, None, 2 * stride)
        earlier = slice(first - stride, length - stride, 2 * stride)
        factor = keep[:, later]
        total[:, later].addcmul_(factor, cleared(total[:, earlier], factor))
        if update_keep:
            factor.mul_(cleared(keep[:, earlier], factor))

    for stride in strides:  # The up-sweep.
        combine(2 * stride - 1, stride, update_keep=True)
    for stride in reversed(strides):  # The down-sweep.
        combine(3 * stride - 1, stride, update_keep=False)
    return total


@torch.library.custom_op("longcarry::recurrence", mutates_args=())
def _recurrence(keep: Tensor, add: Tensor, first: Tensor) -> Tensor:
    # The first state enters as one more step, which keeps nothing and adds `first`.
    keep = torch.cat([torch.zeros_like(keep[:, :1]), keep], 1)
    add = torch.cat([first[:, None], add], 1)
    return _parallel_scan(keep, add).contiguous()


def _empty_output(keep: Tensor, add: Tensor, first: Tensor) -> Tensor:
    return add.new_empty(add.shape[0], add.shape[1] + 1, *add.shape[2:])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    keep, _, _ = inputs
    ctx.save_for_backward(keep, output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradient of the states follows the same recurrence, backwards in time."""
    keep, states = ctx.saved_tensors
    d_states = recurrence(keep.flip(1), grad[:, :-1].flip(1), grad[:, -1]).flip(1)
    d_add = d_states[:, 1:]
    d_first = d_states[:, 0]
    d_keep = None
    if ctx.needs_input_grad[0]:
        d_keep = (d_add * states[:, :-1]).masked_fill(keep == 0, 0).sum_to_size(keep.shape)
    return d_keep, d_add, d_first


_recurrence.register_fake(_empty_output)
_recurrence.register_autograd(_backward, setup_context=_save)
