"""The loss with all logits in memory at once. The tests compare every back end with it."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, compiled: bool) -> Tensor:
    logits = x.flatten(0, -2) @ weight.T
    accum_dtype = torch.promote_types(logits.dtype, torch.float32)
    targets = targets.flatten().clamp(min=-1)  # Every negative target is masked.
    return F.cross_entropy(logits.to(accum_dtype), targets, ignore_index=-1, reduction="sum")


@torch.no_grad()
def token_scores(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = x @ weight.T
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = -logits.log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return torch.stack([losses, logits.argmax(-1) == targets]).masked_fill(targets < 0, 0)
