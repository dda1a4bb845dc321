import torch
from torch import Tensor

from longcarry.kernels.recurrence import recurrence


def gated_scan(
    logits: Tensor,
    values: Tensor,
    bias: Tensor,
    starts: Tensor,
    state: Tensor,
    surprise: Tensor | None,
    weight: Tensor | None,
) -> tuple[Tensor, Tensor]:
    logits = logits + bias
    if surprise is not None and weight is not None:
        logits = torch.addcmul(logits, surprise[..., None], weight)
    keep = torch.sigmoid(-logits).masked_fill(starts[..., None], 0)
    states = recurrence(keep, torch.sigmoid(logits) * torch.tanh(values.to(state.dtype)), state)
    return states[:, 1:].to(values.dtype), states[:, -1].clone(memory_format=torch.contiguous_format)
