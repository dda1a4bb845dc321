"""The gated scan, which serves both DSRN states.

    g_t = sigmoid(logits_t + bias + surprise_t · weight)
    s_t = (1 - g_t) s_{t-1} + g_t tanh(values_t)          s_{t-1} is 0 at a start

inputs    [B, T, 2 C]: the logits, then the values, as one projection leaves them
bias      [C], fp32: added here, because a bf16 sum would drown the logits of a long half-life
starts    [B, T], bool
state     [B, C], fp32: s before the first token
surprise  [B, T], fp32, or None
weight    [C], fp32, or None

Returns every s_t in the dtype of `inputs`, and the last one in fp32.
"""

from collections.abc import Callable

from torch import Tensor

GatedScan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, Tensor | None], tuple[Tensor, Tensor]]
