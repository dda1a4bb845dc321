"""The loss in PyTorch, and each token's scores for evaluation."""

import torch
from torch import Tensor

from longcarry.kernels.common import compiling
from longcarry.kernels.loss.tiled import over_tiles

SCORES_TILE = 1024  # tokens; their softmax is uncompiled, and takes six bytes a logit


def _tile_loss(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_p = torch.log_softmax(wide, -1, out=None if torch.compiler.is_compiling() else wide)
    of_target = log_p.gather(1, targets)
    if not with_gradient:
        return -of_target, None
    return -of_target, log_p.exp_().to(logits.dtype).scatter_(1, targets, of_target.expm1().to(logits.dtype))


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, compiled: bool) -> Tensor:
    return over_tiles(x, weight, targets, compiling.compiled(_tile_loss) if compiled else _tile_loss)


@torch.no_grad()
def token_scores(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """[2, ...] in fp32: each token's loss, and whether its target is the likeliest. Both are 0 where it is masked."""
    scores = []
    for rows, wanted in zip(x.flatten(0, -2).split(SCORES_TILE), targets.flatten().split(SCORES_TILE), strict=True):
        logits = rows @ weight.T
        is_likeliest = logits.argmax(1) == wanted
        loss, _ = _tile_loss(logits, wanted.clamp(min=0)[:, None], with_gradient=False)
        scores.append(torch.stack([loss[:, 0], is_likeliest]))
    return torch.cat(scores, 1).view(2, *targets.shape).masked_fill(targets < 0, 0)
