"""The output projection and the cross-entropy together, over tiles of tokens, so that all logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from longcarry.kernels import compiling
from longcarry.kernels.select import zero_where

Loss = Callable[[Tensor, Tensor, Tensor, bool], Tensor]

TILE = {"cpu": 1024, "cuda": 2048}  # tokens: enough for a matrix product to run at its full rate


def _tile_loss(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
    """Each token's loss, and its gradient by the logits, which it may overwrite."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_p = torch.log_softmax(wide, -1, out=None if torch.compiler.is_compiling() else wide)
    of_target = log_p.gather(1, targets)
    if not with_gradient:
        return -of_target, None
    return -of_target, log_p.exp_().to(logits.dtype).scatter_(1, targets, of_target.expm1().to(logits.dtype))


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each tile's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, learning: bool, compiled: bool, widening: bool
    ) -> Tensor:
        tile_loss: Any = compiling.compiled(_tile_loss) if compiled else _tile_loss
        tile, wide = TILE.get(x.device.type, TILE["cuda"]), torch.promote_types(x.dtype, torch.float32)
        d_x = torch.empty_like(x) if learning and ctx.needs_input_grad[0] else None
        d_weight = torch.zeros_like(weight, dtype=wide) if learning and ctx.needs_input_grad[1] else None
        masked, losses = targets[:, None] < 0, []
        x, targets = zero_where(masked, x), targets[:, None].clamp(min=0)  # so a masked token adds nothing to d_weight
        for begin in range(0, len(x), tile):
            rows = slice(begin, begin + tile)
            loss, d_logits = tile_loss(x[rows] @ weight.T, targets[rows], learning)
            losses.append(loss)
            if d_x is not None:
                torch.mm(d_logits, weight, out=d_x[rows])
            if d_weight is not None and x.dtype == wide:
                d_weight.addmm_(d_logits.T, x[rows])
            elif d_weight is not None and widening:
                torch.addmm(d_weight, d_logits.T, x[rows], out_dtype=wide, out=d_weight)
            elif d_weight is not None:
                d_weight += d_logits.T @ x[rows]
        ctx.save_for_backward(None if d_x is None else zero_where(masked, d_x), d_weight)
        ctx.dtype = x.dtype
        return torch.cat(losses).masked_fill(masked, 0).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        def scaled(grad: Tensor) -> Tensor:
            # In fp32: rounding the scale itself to bf16 would bias every gradient the same way.
            return torch.mul(grad.to(scale.dtype), scale, out=torch.empty_like(grad, dtype=ctx.dtype))

        return *(None if grad is None else scaled(grad) for grad in ctx.saved_tensors), None, None, None, None


@torch.no_grad()
def token_scores(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """[2, ...] in fp32: each token's loss, and whether its target is the likeliest. Both are 0 where it is masked."""
    tile, scores = TILE.get(x.device.type, TILE["cuda"]), []
    for rows, wanted in zip(x.flatten(0, -2).split(tile), targets.flatten().split(tile), strict=True):
        logits = rows @ weight.T
        is_likeliest = logits.argmax(1) == wanted
        loss, _ = _tile_loss(logits, wanted.clamp(min=0)[:, None], with_gradient=False)
        scores.append(torch.stack([loss[:, 0], is_likeliest]))
    return torch.cat(scores, 1).view(2, *targets.shape).masked_fill(targets < 0, 0)


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, compiled: bool, widening: bool = False) -> Tensor:
    """Σ cross-entropy(x Wᵀ, target) in fp32, for x [..., D] and weight [V, D]. A negative target is masked.

    `widening` has a GPU's matrix product add straight to the weight's fp32 gradient.
    """
    options = torch.is_grad_enabled(), compiled, widening
    return _LinearCrossEntropy.apply(x.flatten(0, -2), weight, targets.flatten(), *options)
