"""The loss in PyTorch, and each token's scores for evaluation."""

import torch
from torch import Tensor

from longcarry.kernels.common import compiling
from longcarry.kernels.loss.tiled import over_tiles

# The tokens that evaluation scores at once. Its softmax is not compiled, and so takes six bytes for each logit.
SCORES_TILE = 1024


def _tile_loss(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
    accum_dtype = torch.promote_types(logits.dtype, torch.float32)
    upcast = logits.to(accum_dtype)
    # Uncompiled, the softmax runs in place to save memory. The compiler plans its own buffers.
    log_p = torch.log_softmax(upcast, -1, out=None if torch.compiler.is_compiling() else upcast)
    target_log_p = log_p.gather(1, targets)
    losses = -target_log_p
    if not with_gradient:
        return losses, None
    # The gradient is p, and p - 1 at the target. expm1 keeps that accurate when p is near 1.
    d_logits = log_p.exp_().to(logits.dtype)
    d_logits.scatter_(1, targets, target_log_p.expm1().to(logits.dtype))
    return losses, d_logits


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, compiled: bool) -> Tensor:
    tile_loss = compiling.compiled(_tile_loss) if compiled else _tile_loss
    return over_tiles(x, weight, targets, tile_loss)


@torch.no_grad()
def token_scores(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Each token's loss, and whether its target is the likeliest token, as [2, ...] in fp32.

    Both are 0 where the target is masked.
    """
    x_tiles = x.flatten(0, -2).split(SCORES_TILE)
    target_tiles = targets.flatten().split(SCORES_TILE)
    scores = []
    for x_tile, target_tile in zip(x_tiles, target_tiles, strict=True):
        logits = x_tile @ weight.T
        is_likeliest = logits.argmax(1) == target_tile
        losses, _ = _tile_loss(logits, target_tile.clamp(min=0)[:, None], with_gradient=False)
        scores.append(torch.stack([losses[:, 0], is_likeliest]))
    return torch.cat(scores, 1).view(2, *targets.shape).masked_fill(targets < 0, 0)
