import torch
from torch import Tensor

from longcarry.kernels.common.softcap import cap


def depth_attention(q: Tensor, kv: Tensor, softcap: float | None) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    k, v = kv.permute(3, 1, 2, 4, 0, 5).contiguous().to(wide)  # [B, T, G, L, d]
    scores = q.unflatten(2, (k.shape[2], -1)).to(wide) @ k.mT * q.shape[-1] ** -0.5
    weights = cap(scores, softcap).movedim(-1, 0).softmax(0).movedim(0, -1)  # a CPU is slow along so short a last axis
    return (weights @ v).flatten(2, 3).to(q.dtype)
