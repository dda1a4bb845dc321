"""Depth attention in PyTorch, as two batched matrix products."""

import torch
from torch import Tensor

from longcarry.kernels.common.softcap import cap


def depth_attention(q: Tensor, kv: Tensor, softcap: float | None) -> Tensor:
    accum_dtype = torch.promote_types(q.dtype, torch.float32)
    k, v = kv.permute(3, 1, 2, 4, 0, 5).contiguous().to(accum_dtype)  # Each is [B, T, G, L, d].
    queries = q.unflatten(2, (k.shape[2], -1)).to(accum_dtype)  # [B, T, G, H / G, d]
    scores = cap(queries @ k.mT * q.shape[-1] ** -0.5, softcap)
    # The layers move to the front, because a CPU's softmax is slow along a last dimension that is so short.
    weights = scores.movedim(-1, 0).softmax(0).movedim(0, -1)
    return (weights @ v).flatten(2, 3).to(q.dtype)
