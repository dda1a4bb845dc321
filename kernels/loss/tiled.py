"""The loop over tiles of tokens that both back ends of the loss share. They differ only in a tile's softmax."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from longcarry.kernels.common.select import zero_where
from longcarry.kernels.loss import TILE

# It takes logits [N, V], which it may overwrite, targets [N, 1], and whether a gradient is wanted.
# It returns each token's loss [N, 1], and the gradient of that loss with respect to the logits.
TileLoss = Callable[[Tensor, Tensor, bool], tuple[Tensor, Tensor | None]]


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Add `left @ right` to `total`, which is in fp32 or better. The first product overwrites what `total` holds."""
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
    """Computes the gradients in the forward pass, while each tile's logits exist. The backward pass scales them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, with_gradient: bool, tile_loss: TileLoss
    ) -> Tensor:
        accum_dtype = torch.promote_types(x.dtype, torch.float32)
        d_x = torch.empty_like(x) if with_gradient and ctx.needs_input_grad[0] else None
        d_weight = torch.empty_like(weight, dtype=accum_dtype) if with_gradient and ctx.needs_input_grad[1] else None
        masked = targets[:, None] < 0
        x = zero_where(masked, x)  # A masked token then adds nothing to d_weight.
        targets = targets[:, None].clamp(min=0)
        tile = TILE.get(x.device.type, TILE["cuda"])
        losses = []
        for begin in range(0, len(x), tile):
            rows = slice(begin, begin + tile)
            loss, d_logits = tile_loss(x[rows] @ weight.T, targets[rows], with_gradient)
            losses.append(loss)
            if d_logits is not None and d_x is not None:
                torch.mm(d_logits, weight, out=d_x[rows])
            if d_logits is not None and d_weight is not None:
                _add_product(d_weight, d_logits.T, x[rows], is_first=begin == 0)
            del d_logits  # Free this tile's logits before the next tile's are made.
        if d_x is not None:
            d_x = zero_where(masked, d_x)
        ctx.save_for_backward(d_x, d_weight)
        ctx.dtype = x.dtype
        return torch.cat(losses).masked_fill(masked, 0).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(grad: Tensor | None) -> Tensor | None:
            if grad is None:
                return None
            # The product is taken in fp32, because a scale rounded to bf16 would bias every gradient the same way.
            return torch.mul(grad.to(scale.dtype), scale, out=torch.empty_like(grad, dtype=ctx.dtype))

        d_x, d_weight = ctx.saved_tensors
        return scaled(d_x), scaled(d_weight), None, None, None


def over_tiles(x: Tensor, weight: Tensor, targets: Tensor, tile_loss: TileLoss) -> Tensor:
    with_gradient = torch.is_grad_enabled()  # Inside an autograd function's forward pass, this is always False.
    return _LinearCrossEntropy.apply(x.flatten(0, -2), weight, targets.flatten(), with_gradient, tile_loss)
