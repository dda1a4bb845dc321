"""Each token's softmax attention over its own earlier layers.

    out_t = Σ_i softmax_i(cap(q_t·k_{i,t} / √d)) v_{i,t}

q        [B, T, H, d]
kv       [L, B, T, 2, G, d]: keys and values, as one projection leaves them, with one entry for each earlier layer;
         each of the G heads serves H / G consecutive query heads
softcap  see `kernels.common.softcap.cap`

Returns out, shaped and typed as q. No token sees another, so there are no starts and no state.
"""

from collections.abc import Callable

from torch import Tensor

DepthAttention = Callable[[Tensor, Tensor, float | None], Tensor]
