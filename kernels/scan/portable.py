import torch
from torch import Tensor

from longcarry.kernels.common.recurrence import recurrence
from longcarry.kernels.common.select import zero_where


def gated_scan(
    inputs: Tensor, bias: Tensor, starts: Tensor, state: Tensor, surprise: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    logits, values = inputs.chunk(2, -1)
    logits = logits + bias
    if surprise is not None and weight is not None:
        logits = torch.addcmul(logits, surprise[..., None], weight)
    keep = zero_where(starts[..., None], torch.sigmoid(-logits))
    states = recurrence(keep, torch.sigmoid(logits) * torch.tanh(values.to(state.dtype)), state)
    return states[:, 1:].to(values.dtype), states[:, -1].clone(memory_format=torch.contiguous_format)
