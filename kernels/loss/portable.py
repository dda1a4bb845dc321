"""The loss in PyTorch, and each token's scores for evaluation."""

import torch
from torch import Tensor

from longcarry.kernels.common.compiling import compiled_if
from longcarry.kernels.common.fp8 import GRADIENTS
from longcarry.kernels.loss.tiled import GRADIENT_UNIT, Softmax, loss_over_tiles, scores_over_tiles

# The tokens that evaluation scores at once. Its softmax is not compiled, and so takes six bytes for each logit.
SCORES_TILE = 1024


def _tile_loss(logits: Tensor, targets: Tensor, with_gradient: bool, units: Tensor | None) -> Softmax:
    accum_dtype = torch.promote_types(logits.dtype, torch.float32)
    upcast = logits.to(accum_dtype) if units is None else logits * units
    # Uncompiled, the softmax runs in place to save memory. The compiler plans its own buffers.
    log_p = torch.log_softmax(upcast, -1, out=None if torch.compiler.is_compiling() else upcast)
    target_log_p = log_p.gather(1, targets)
    losses = -target_log_p
    if not with_gradient:
        return Softmax(losses)
    # The gradient is p, and p - 1 at the target. expm1 keeps that accurate when p is near 1.
    d_logits = log_p.exp_().to(logits.dtype)
    d_logits.scatter_(1, targets, target_log_p.expm1().to(logits.dtype))
    if units is None:
        return Softmax(losses, d_logits)
    return Softmax(losses, d_logits, (d_logits / GRADIENT_UNIT).to(GRADIENTS))


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, compiled: bool, fp8: bool = False) -> Tensor:
    return loss_over_tiles(x, weight, targets, compiled_if(compiled, _tile_loss), compiled, fp8)


def token_scores(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return scores_over_tiles(x, weight, targets, _tile_loss, SCORES_TILE)
