"""The loops over tiles of tokens that both back ends of the loss share. They differ only in a tile's softmax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longcarry.kernels.common.compiling import compiled_if
from longcarry.kernels.common.fp8 import MULTIPLE, Scaled, product, product_in_row_units
from longcarry.kernels.common.select import zero_where
from longcarry.kernels.loss import TILE

GRADIENT_UNIT = 2.0**-15  # of the logits' gradient in fp8, which lies between -1 and 1


class Softmax(NamedTuple):
    losses: Tensor  # [N, 1]
    d_logits: Tensor | None = None
    d_logits_in_fp8: Tensor | None = None


# It takes logits [N, V], which it may overwrite, targets [N, 1], and whether a gradient is wanted. Last come the
# logits' units [N, 1], if they are the product of factors in fp8. Then it returns the gradient in fp8 too.
TileLoss = Callable[[Tensor, Tensor, bool, Tensor | None], Softmax]


class _Head:
    """The products with the head's weight."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def logits(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return x @ self.weight.T, None

    def input_gradient(self, softmax: Softmax, out: Tensor) -> None:
        assert softmax.d_logits is not None
        torch.mm(softmax.d_logits, self.weight, out=out)


def _in_fp8(weight: Tensor) -> tuple[Scaled, Scaled]:
    rounded = Scaled.of(weight)
    return rounded, rounded.transposed()


class _Fp8Head:
    """The same in fp8. The weight's gradient is not, because only a 16-bit product can add to its fp32 sum."""

    def __init__(self, weight: Tensor, compiled: bool) -> None:
        self.weight, self.transposed = compiled_if(compiled, _in_fp8)(weight)
        self.by_row = compiled_if(compiled, Scaled.by_row)
        self.gradient_unit = torch.full_like(self.weight.unit, GRADIENT_UNIT)

    def logits(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs = self.by_row(x)
        return product_in_row_units(inputs, self.weight, x.dtype), inputs.unit

    def input_gradient(self, softmax: Softmax, out: Tensor) -> None:
        assert softmax.d_logits_in_fp8 is not None
        out.copy_(product(Scaled(softmax.d_logits_in_fp8, self.gradient_unit), self.transposed, out.dtype))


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
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        with_gradient: bool,
        tile_loss: TileLoss,
        head: _Head | _Fp8Head,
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
            logits, units = head.logits(x[rows])
            softmax = tile_loss(logits, targets[rows], with_gradient, units)
            losses.append(softmax.losses)
            if d_x is not None:
                head.input_gradient(softmax, d_x[rows])
            if softmax.d_logits is not None and d_weight is not None:
                _add_product(d_weight, softmax.d_logits.T, x[rows], is_first=begin == 0)
            del logits, softmax  # Free this tile's logits before the next tile's are made.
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
        return scaled(d_x), scaled(d_weight), None, None, None, None


def loss_over_tiles(
    x: Tensor, weight: Tensor, targets: Tensor, tile_loss: TileLoss, compiled: bool, fp8: bool
) -> Tensor:
    fits_fp8 = all(side % MULTIPLE == 0 for side in weight.shape)
    head = _Fp8Head(weight.detach(), compiled) if fp8 and fits_fp8 else _Head(weight)
    with_gradient = torch.is_grad_enabled()  # Inside an autograd function's forward pass, this is always False.
    return _LinearCrossEntropy.apply(x.flatten(0, -2), weight, targets.flatten(), with_gradient, tile_loss, head)


@torch.no_grad()
def scores_over_tiles(x: Tensor, weight: Tensor, targets: Tensor, tile_loss: TileLoss, tile: int) -> Tensor:
    x_tiles = x.flatten(0, -2).split(tile)
    target_tiles = targets.flatten().split(tile)
    scores = []
    for x_tile, target_tile in zip(x_tiles, target_tiles, strict=True):
        logits = x_tile @ weight.T
        is_likeliest = logits.argmax(1) == target_tile
        losses = tile_loss(logits, target_tile.clamp(min=0)[:, None], False, None).losses
        scores.append(torch.stack([losses[:, 0], is_likeliest]))
        del logits
    return torch.cat(scores, 1).view(2, *targets.shape).masked_fill(targets < 0, 0)
