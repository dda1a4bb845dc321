"""Normalised causal linear attention within documents.

    out_t = Σ_j (φ(q_t)·φ(k_j)) v_j / (Σ_j φ(q_t)·φ(k_j) + EPS)        j ≤ t in t's document; φ = elu + 1

q       [B, T, H, d]
k, v    [B, T, G, d]: each of the G heads serves H / G consecutive query heads
starts  [B, T], bool
sums    [B, G, d + 1, d], fp32: Σ v φ(k)ᵀ over the document so far, with the normaliser Σ φ(k) as the last row

Returns out, shaped and typed as q, and the sums after the last token.
"""

from collections.abc import Callable

from torch import Tensor

EPS = 1e-6

LinearAttention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
