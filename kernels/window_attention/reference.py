"""Window attention for one query at a time. The tests compare every back end with it."""

import torch
from torch import Tensor

from longcarry.kernels.common.reference import softmax_attention
from longcarry.kernels.window_attention import WindowAttention


def mask(first: Tensor, carried: int) -> Tensor:
    """Each query's first key is all that `attend` needs."""
    return first


def attend(q: Tensor, k: Tensor, v: Tensor, first: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    carried = k.shape[1] - q.shape[1]
    outs = []
    lses = []
    for row, first_keys in enumerate(first.tolist()):
        for t, first_key in enumerate(first_keys):
            visible = slice(first_key, carried + t + 1)
            out, lse = softmax_attention(q[row, t], k[row, visible], v[row, visible], softcap)
            outs.append(out)
            lses.append(lse)
    return torch.stack(outs).view(q.shape), torch.stack(lses).view(q.shape[:3])


window_attention = WindowAttention(mask, attend)
