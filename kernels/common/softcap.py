"""Soft-capping of attention scores."""

import torch
from torch import Tensor


def cap(scores: Tensor, softcap: float | None) -> Tensor:
    """Squash attention scores into ±softcap. A softcap of None leaves them as they are."""
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)
