"""The output projection, and what can be asked of it."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from longcarry.model.block import Execution


class Prediction(NamedTuple):
    logits: Tensor | None = None
    loss: Tensor | None = None


# From the final hidden states [B, T, D], the head's weight and the targets [B, T].
type Predict = Callable[[Tensor, Tensor, Tensor | None, Execution], Prediction]


def logits_or_loss(x: Tensor, weight: Tensor, targets: Tensor | None, execution: Execution) -> Prediction:
    """The logits, or with targets the summed loss, for which all logits never exist at once."""
    if targets is None:
        return Prediction(logits=F.linear(x, weight))
    return Prediction(loss=execution.kernels.loss(x, weight, targets, execution.compiled))


def scores_by_token(x: Tensor, weight: Tensor, targets: Tensor | None, execution: Execution) -> Prediction:
    """For evaluation, a loss of [2, B, T]: each token's own, and whether the likeliest token was its target."""
    assert targets is not None
    return Prediction(loss=execution.kernels.token_scores(x, weight, targets))


class Head(nn.Module):
    """The prediction is made inside `forward`, which is the only place where ZeRO-3 has gathered the weight."""

    def __init__(self, weight: nn.Parameter, execution: Execution) -> None:
        super().__init__()
        self.weight = weight
        self.execution = execution

    def forward(self, x: Tensor, targets: Tensor | None, predict: Predict) -> Prediction:
        return predict(x, self.weight, targets, self.execution)
