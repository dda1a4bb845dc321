"""The gated scan in PyTorch, as a parallel scan over time."""

import torch
from torch import Tensor

from longcarry.kernels.common.recurrence import recurrence
from longcarry.kernels.common.select import zero_where


def gate_logits(projected: Tensor, bias: Tensor, surprise: Tensor | None, weight: Tensor | None) -> Tensor:
    logits = projected + bias
    if surprise is not None and weight is not None:
        logits = torch.addcmul(logits, surprise[..., None], weight)
    return logits


def gated_scan(
    inputs: Tensor, bias: Tensor, starts: Tensor, state: Tensor, surprise: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    projected, values = inputs.chunk(2, -1)
    logits = gate_logits(projected, bias, surprise, weight)
    keep = zero_where(starts[..., None], torch.sigmoid(-logits))
    add = torch.sigmoid(logits) * torch.tanh(values.to(state.dtype))
    states = recurrence(keep, add, state)
    # The last state is copied, because a view of it would keep all the states in memory.
    return states[:, 1:].to(values.dtype), states[:, -1].clone(memory_format=torch.contiguous_format)
