"""Initial values. Each function here returns an `Initial`, which fills an empty fp32 tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

# It must draw from the generator alone, so that a weight is the same on every rank.
type Initial = Callable[[Tensor, torch.Generator], Tensor]


def constant(value: float) -> Initial:
    return lambda weight, generator: weight.fill_(value)


def normal(std: float = 0.02) -> Initial:
    return lambda weight, generator: weight.normal_(0, std, generator=generator)


def uniform(bound: float) -> Initial:
    return lambda weight, generator: weight.uniform_(-bound, bound, generator=generator)


def orthogonal(gain: float) -> Initial:
    return lambda weight, generator: torch.nn.init.orthogonal_(weight, gain, generator)
