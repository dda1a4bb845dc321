"""Fused linear cross-entropy. It takes a tile of tokens at a time, so that the logits never all exist at once.

    loss = Σ_t cross-entropy(x_t Wᵀ, target_t)

x         [..., D]
weight    [V, D]
targets   [...], int64; a negative one is masked
compiled  whether the portable back end may compile its softmax, and either back end its casts to fp8

Returns the loss in fp32.

For evaluation, `token_scores(x, weight, targets)` returns [2, ...] in fp32: each token's loss, and whether its target
is the likeliest token. Both are 0 where the target is masked, and they have no gradient.
"""

from collections.abc import Callable

from torch import Tensor

# The tokens in a tile. These are enough for a matrix product to run at its full rate.
TILE = {"cpu": 1024, "cuda": 4096}

Loss = Callable[[Tensor, Tensor, Tensor, bool], Tensor]
TokenScores = Callable[[Tensor, Tensor, Tensor], Tensor]
