"""The softmax of the loss in Triton. As in Liger, one kernel overwrites a token's logits with their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longcarry.kernels.common.triton_math import exp, launch
from longcarry.kernels.loss.tiled import over_tiles

LOGITS_AT_ONCE = 16384
WARPS = 32  # so that few tokens are under way at once, and their second reading comes from the cache


@triton.jit(do_not_specialize=["N"])
def cross_entropy(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor,
    N: tl.int32, V: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, WITH_GRADIENT: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = logits + token.to(tl.int64) * V
    highest = tl.full((TOKENS, 1), -1e30, tl.float32)
    total = tl.zeros((TOKENS, 1), tl.float32)
    for begin in range(0, V, BLOCK):
        column = begin + tl.arange(0, BLOCK)[None, :]
        inside = (token < N) & (column < V)
        values = tl.load(row + column, inside, float("-inf"), eviction_policy="evict_last").to(tl.float32)
        raised = tl.maximum(highest, tl.max(values, 1, keep_dims=True))
        total = total * exp(highest - raised) + tl.sum(exp(values - raised), 1, keep_dims=True)
        highest = raised
    total = tl.where(token < N, total, 1.0)
    target = tl.load(targets + token, token < N, 0)
    of_target = tl.load(row + target, token < N, 0.0).to(tl.float32)
    tl.store(losses + token, highest - of_target + tl.log(total), token < N)

    if WITH_GRADIENT:
        tl.debug_barrier()  # the target's logit must have been read before any thread overwrites it
        share = 1 / total
        for done in range(0, V, BLOCK):
            column = (V - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)[None, :]  # last read, first read again
            inside = (token < N) & (column < V)
            values = tl.load(row + column, inside, float("-inf"), eviction_policy="evict_first").to(tl.float32)
            gradient = exp(values - highest) * share - tl.where(column == target.to(tl.int32), 1.0, 0.0)
            tl.store(row + column, gradient, inside, eviction_policy="evict_first")


def _tile_loss(logits: Tensor, targets: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
    count, vocabulary = logits.shape
    losses = logits.new_empty(count, 1, dtype=torch.float32)
    block = min(LOGITS_AT_ONCE, triton.next_power_of_2(vocabulary))
    tokens = LOGITS_AT_ONCE // block
    grid = (triton.cdiv(count, tokens),)
    sizes = (count, vocabulary, tokens, block)
    launch(cross_entropy, grid, logits, targets.contiguous(), losses, *sizes, with_gradient, num_warps=WARPS)
    return losses, logits if with_gradient else None


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor, compiled: bool) -> Tensor:
    return over_tiles(x, weight, targets, _tile_loss)
