"""What a whole run of tokens keeps of the state that enters it. What it adds is the scan's last state from zero."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.scan.portable import gate_logits


def log_kept(inputs: Tensor, bias: Tensor, starts: Tensor, surprise: Tensor | None, weight: Tensor | None) -> Tensor:
    """[B, C], fp32: the logarithm of the product of all 1 - g, or -inf if a document starts."""
    logits = gate_logits(inputs[..., : len(bias)], bias, surprise, weight)
    log_keep = F.logsigmoid(-logits).sum(1)
    return log_keep.masked_fill(starts.any(1, keepdim=True), -torch.inf)
