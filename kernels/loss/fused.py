"""The softmax of the loss in Triton. As in Liger, one kernel overwrites a token's logits with their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longcarry.kernels.common.fp8 import GRADIENTS
from longcarry.kernels.common.triton_math import exp, launch
from longcarry.kernels.loss import TILE
from longcarry.kernels.loss.tiled import GRADIENT_UNIT, Softmax, loss_over_tiles, scores_over_tiles

LOGITS_AT_ONCE = 16384  # In one program. With a smaller vocabulary, a program takes several tokens.
# With so many warps to a program, few tokens are in flight at once, so their logits are still cached when read again.
WARPS = 32
FP8_SCALE = tl.constexpr(1 / GRADIENT_UNIT)


@triton.jit(do_not_specialize=["N"])
def cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    units: tl.tensor,
    d_logits_in_fp8: tl.tensor,
    N: tl.int32,
    V: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    WITH_GRADIENT: tl.constexpr,
) -> None:
    """The first pass over a token's logits is an online softmax. The second writes the gradient in their place."""
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = logits + token.to(tl.int64) * V
    unit = 1.0 if units is None else tl.load(units + token, token < N, 1.0)
    running_max = tl.full((TOKENS, 1), -1e30, tl.float32)
    sum_exp = tl.zeros((TOKENS, 1), tl.float32)
    for begin in range(0, V, BLOCK):
        column = begin + tl.arange(0, BLOCK)[None, :]
        mask = (token < N) & (column < V)
        values = tl.load(row + column, mask, float("-inf"), eviction_policy="evict_last").to(tl.float32) * unit
        new_max = tl.maximum(running_max, tl.max(values, 1, keep_dims=True))
        sum_exp = sum_exp * exp(running_max - new_max) + tl.sum(exp(values - new_max), 1, keep_dims=True)
        running_max = new_max
    sum_exp = tl.where(token < N, sum_exp, 1.0)
    target = tl.load(targets + token, token < N, 0)
    target_logit = tl.load(row + target, token < N, 0.0).to(tl.float32) * unit
    tl.store(losses + token, running_max - target_logit + tl.log(sum_exp), token < N)

    if WITH_GRADIENT:
        tl.debug_barrier()  # The target's logit must have been read before any thread overwrites it.
        inverse_sum = 1 / sum_exp
        # This pass goes backwards, because the blocks that were read last are the likeliest to be in the cache.
        for done in range(0, V, BLOCK):
            column = (V - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)[None, :]
            mask = (token < N) & (column < V)
            values = tl.load(row + column, mask, float("-inf"), eviction_policy="evict_first").to(tl.float32) * unit
            probability = exp(values - running_max) * inverse_sum
            gradient = probability - tl.where(column == target.to(tl.int32), 1.0, 0.0)
            tl.store(row + column, gradient, mask, eviction_policy="evict_first")
            if d_logits_in_fp8 is not None:
                narrow_row = d_logits_in_fp8 + token.to(tl.int64) * V
                tl.store(narrow_row + column, gradient * FP8_SCALE, mask, eviction_policy="evict_first")


def _tile_loss(logits: Tensor, targets: Tensor, with_gradient: bool, units: Tensor | None) -> Softmax:
    count, vocab_size = logits.shape
    losses = logits.new_empty(count, 1, dtype=torch.float32)
    block = min(LOGITS_AT_ONCE, triton.next_power_of_2(vocab_size))
    tokens_per_program = LOGITS_AT_ONCE // block
    grid = (triton.cdiv(count, tokens_per_program),)
    sizes = (count, vocab_size, tokens_per_program, block)
    in_fp8 = torch.empty_like(logits, dtype=GRADIENTS) if with_gradient and units is not None else None
    tensors = (logits, targets.contiguous(), losses, units, in_fp8)
    launch(cross_entropy, grid, *tensors, *sizes, with_gradient, num_warps=WARPS)
    return Softmax(losses, logits if with_gradient else None, in_fp8)


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, compiled: bool, fp8: bool = False) -> Tensor:
    return loss_over_tiles(x, weight, targets, _tile_loss, compiled, fp8)


def token_scores(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return scores_over_tiles(x, weight, targets, _tile_loss, TILE["cuda"])
