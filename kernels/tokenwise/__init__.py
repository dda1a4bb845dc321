"""Operations that take each token by itself: RMSNorm and SwiGLU.

    rms_norm(x, weight, eps) = x / √(mean(x²) + eps) · weight
    swiglu(gate, up)         = gate · sigmoid(gate) · up

x, gate, up  [..., D]
weight       [D]

Each returns a tensor with the shape and dtype of its first argument. They have no Triton kernels, because on a GPU
torch.compile fuses the portable versions with the operations around them.
"""

from collections.abc import Callable

from torch import Tensor

RMSNorm = Callable[[Tensor, Tensor, float], Tensor]
SwiGLU = Callable[[Tensor, Tensor], Tensor]
