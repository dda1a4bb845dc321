"""The walk over tiles of tokens that both back ends of the loss take."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from longcarry.kernels.common.select import zero_where
from longcarry.kernels.loss import TILE

# Takes logits [N, V], which it may overwrite, targets [N, 1], and whether a gradient is wanted.
# Returns each token's loss [N, 1], and its gradient by the logits.
TileLoss = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]


def _tile_of(x: Tensor) -> int:
    return TILE.get(x.device.type, TILE["cuda"])


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """`total` is in fp32 or better, and holds nothing yet if this is the first product."""
    beta = 0 if is_first else 1
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, left, right, beta=beta, out_dtype=total.dtype, out=total)
    elif is_first:
        total.copy_(left @ right)
    else:
        total += left @ right


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each tile's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, learning: bool, tile_loss: TileLoss) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        d_x = torch.empty_like(x) if learning and ctx.needs_input_grad[0] else None
        d_weight = torch.empty_like(weight, dtype=wide) if learning and ctx.needs_input_grad[1] else None
        masked = targets[:, None] < 0
        x = zero_where(masked, x)  # so a masked token adds nothing to d_weight
        targets = targets[:, None].clamp(min=0)
        losses = []
        for begin in range(0, len(x), _tile_of(x)):
            rows = slice(begin, begin + _tile_of(x))
            loss, d_logits = tile_loss(x[rows] @ weight.T, targets[rows], learning)
            losses.append(loss)
            if d_logits is not None and d_x is not None:
                torch.mm(d_logits, weight, out=d_x[rows])
            if d_logits is not None and d_weight is not None:
                _add_product(d_weight, d_logits.T, x[rows], is_first=begin == 0)
            del d_logits  # before the next tile's are made
        ctx.save_for_backward(None if d_x is None else zero_where(masked, d_x), d_weight)
        ctx.dtype = x.dtype
        return torch.cat(losses).masked_fill(masked, 0).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(grad: Tensor) -> Tensor:
            # In fp32: rounding the scale itself to bf16 would bias every gradient the same way.
            return torch.mul(grad.to(scale.dtype), scale, out=torch.empty_like(grad, dtype=ctx.dtype))

        return *(None if grad is None else scaled(grad) for grad in ctx.saved_tensors), None, None, None


def over_tiles(x: Tensor, weight: Tensor, targets: Tensor, tile_loss: TileLoss) -> Tensor:
    return _LinearCrossEntropy.apply(x.flatten(0, -2), weight, targets.flatten(), torch.is_grad_enabled(), tile_loss)
