import torch
from torch import Tensor


def cap(scores: Tensor, softcap: float | None) -> Tensor:
    """Squash attention scores into ±softcap; None leaves them alone."""
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)
