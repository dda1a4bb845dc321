"""Plain softmax attention, which the reference versions of depth and window attention share.

A reference version is the yardstick for the other back ends, so it shares no code with them.
"""

import torch
from torch import Tensor


def repeat_for_query_heads(x: Tensor, query_heads: int) -> Tensor:
    """Repeat each key/value head of `x` [..., G, d] for the query heads that it serves, giving [..., H, d]."""
    return x.repeat_interleave(query_heads // x.shape[-2], -2)


def softmax_attention(q: Tensor, k: Tensor, v: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """Attend from q [..., H, d] over the n entries of k and v [n, ..., G, d].

    Returns the output and the log-sum-exp of the scores.
    """
    k = repeat_for_query_heads(k, q.shape[-2])
    v = repeat_for_query_heads(v, q.shape[-2])
    scores = (q * k).sum(-1) / q.shape[-1] ** 0.5
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    out = (scores.softmax(0)[..., None] * v).sum(0)
    return out, scores.logsumexp(0)
