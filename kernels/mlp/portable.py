"""The MLP as PyTorch provides it."""

import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.tokenwise.portable import swiglu


def mlp(x: Tensor, W_gate: Tensor, W_up: Tensor, W_down: Tensor) -> Tensor:
    return F.linear(swiglu(F.linear(x, W_gate), F.linear(x, W_up)), W_down)
