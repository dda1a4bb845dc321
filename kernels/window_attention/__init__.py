"""Softmax attention in which each query sees one range of keys, ending with its own.

q      [B, T, H, d]
k, v   [B, W + T, G, d]: W carried keys, then the chunk's own, so query t's own key is W + t
first  [B, T], int64: the first key that each query sees; it never decreases along T

`mask(first, W)` prepares the ranges, once for all layers. `attend(q, k, v, mask, softcap)` returns the output,
shaped and typed as q, and the log-sum-exp of the scores, [B, T, H] in fp32. Both are differentiable, so that
further keys, the sinks, can be merged in afterwards.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class WindowAttention(NamedTuple):
    mask: Callable[[Tensor, int], Any]
    attend: Callable[[Tensor, Tensor, Tensor, Any, float | None], tuple[Tensor, Tensor]]
