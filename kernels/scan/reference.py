"""The gated scan as its equations read, one token at a time. The tests compare every back end with it."""

import torch
from torch import Tensor


def gated_scan(
    inputs: Tensor, bias: Tensor, starts: Tensor, state: Tensor, surprise: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    logits, values = inputs.chunk(2, -1)
    states = []
    for t in range(inputs.shape[1]):
        logit = logits[:, t] + bias
        if surprise is not None and weight is not None:
            logit = logit + surprise[:, t, None] * weight
        gate = torch.sigmoid(logit)
        previous = torch.where(starts[:, t, None], 0, state)
        state = (1 - gate) * previous + gate * torch.tanh(values[:, t])
        states.append(state)
    return torch.stack(states, 1).to(inputs.dtype), state
