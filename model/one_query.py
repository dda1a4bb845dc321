"""Softmax attention for a single token. It reads keys and values where they lie, once for each group of heads."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.common.softcap import cap


def one_query(parts: list[tuple[Tensor, Tensor, Tensor]], hidden: Tensor | None, softcap: float | None) -> Tensor:
    """One softmax over all parts, each a query [B, 1, H, d] with its keys and values [B, S, G, d].

    `hidden` [B, all the parts' S] marks the keys to leave out. The first part's keys give the precision.
    """
    q, k, v = parts[0]
    wide, by_group = k.dtype, (k.shape[0], k.shape[2], -1, k.shape[3])
    if len(parts) == 1 and hidden is None and softcap is None:
        out = F.scaled_dot_product_attention(q.to(wide).view(by_group), k.transpose(1, 2), v.transpose(1, 2))
        return out.reshape(q.shape).to(q.dtype)
    each = [query.to(wide).view(by_group) @ keys.to(wide).permute(0, 2, 3, 1) for query, keys, _ in parts]
    scores = cap(torch.cat(each, -1) * q.shape[-1] ** -0.5, softcap)
    if hidden is not None:
        scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    weights = scores.softmax(-1).split_with_sizes([part.shape[-1] for part in each], -1)
    out, *rest = (weight @ values.to(wide).transpose(1, 2) for weight, (*_, values) in zip(weights, parts, strict=True))
    return sum(rest, out).view(q.shape).to(q.dtype)
