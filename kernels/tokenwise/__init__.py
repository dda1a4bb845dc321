"""Operations on each token alone. On a GPU, torch.compile fuses these forms with their neighbours."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

RMSNorm = Callable[[Tensor, Tensor, float], Tensor]
SwiGLU = Callable[[Tensor, Tensor], Tensor]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up
