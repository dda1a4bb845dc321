"""The output projection and the cross-entropy together, over tiles of tokens, so that all logits never exist.

    loss = Σ_t cross-entropy(x_t Wᵀ, target_t)

x         [..., D]
weight    [V, D]
targets   [...], int64; a negative one is masked
compiled  whether the portable back end may compile its softmax

Returns the loss in fp32.
"""

from collections.abc import Callable

from torch import Tensor

TILE = {"cpu": 1024, "cuda": 4096}  # tokens: enough for a matrix product to run at its full rate

Loss = Callable[[Tensor, Tensor, Tensor, bool], Tensor]
