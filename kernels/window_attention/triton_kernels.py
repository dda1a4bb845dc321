"""The Triton kernels of window attention, after FlashAttention-2. fused.py launches them.

A program walks over just the tiles that its range touches, and applies a mask only to those at the range's two ends.
Scores are kept in units of log 2. No kernel adds atomically, so the gradients repeat to the bit.

T is the number of queries in a row, and W the number of carried keys. H heads share G key/value heads of width D.
"""

import triton
import triton.language as tl

from longcarry.kernels.common.triton_math import LOG2_E, dot, tanh


@triton.jit
def _tile(token: tl.tensor, count: tl.int32, HEADS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """The offsets and the mask of one head's vectors at these tokens, among the `count` tokens of a row."""
    column = tl.arange(0, BLOCK_D)[None, :]
    return token[:, None] * (HEADS * D) + column, (token[:, None] < count) & (column < D)


@triton.jit
def _head(tensor: tl.tensor, head: tl.int32, count: tl.int32, HEADS: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    """Where this head begins in the program's row of a tensor [B, count, HEADS, D]."""
    return tensor + (tl.program_id(1).to(tl.int64) * count * HEADS + head) * D


@triton.jit
def _capped(products: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    """The scores over SCALE. The factor is left for later, where it joins the subtraction before the exponential."""
    if CAP is not None:
        products = tanh(products * (SCALE / CAP)) * (CAP / SCALE)
    return products


@triton.jit
def _through_cap(d_scores: tl.tensor, scores: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    if CAP is not None:
        squashed = scores * (SCALE / CAP)
        d_scores *= 1 - squashed * squashed
    return d_scores


@triton.jit
def _query_tile(first: tl.tensor, T: tl.int32, W: tl.int32, H: tl.constexpr, QUERIES: tl.constexpr) -> tl.tensor:
    """This program's top query, its queries, and the first and the last key that each of them sees."""
    top = tl.program_id(0) // H * QUERIES
    query = top + tl.arange(0, QUERIES)
    real_query = tl.minimum(query, T - 1)
    return top, query, tl.load(first + tl.program_id(1) * T + real_query), W + real_query


@triton.jit(do_not_specialize=["T", "W"])
def window_forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    first: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    T: tl.int32,
    W: tl.int32,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each tile of queries and head."""
    head = tl.program_id(0) % H
    top, query, first_key, last_key = _query_tile(first, T, W, H, QUERIES)
    latest_first = tl.max(first_key)
    q_offsets, q_mask = _tile(query, T, H, D, BLOCK_D)
    queries = tl.load(_head(q, head, T, H, D) + q_offsets, q_mask, 0.0)
    k = _head(k, head // (H // G), W + T, G, D)
    v = _head(v, head // (H // G), W + T, G, D)

    running_max = tl.full((QUERIES,), -1e30, tl.float32)
    sum_exp = tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, BLOCK_D), tl.float32)
    for left in range(tl.min(first_key) // KEYS * KEYS, W + tl.minimum(top + QUERIES, T), KEYS):
        key = left + tl.arange(0, KEYS)
        k_offsets, k_mask = _tile(key, W + T, G, D, BLOCK_D)
        scores = _capped(dot(queries, tl.trans(tl.load(k + k_offsets, k_mask, 0.0))), SCALE, CAP)
        if (left < latest_first) | (left + KEYS > W + top):
            sees = (key[None, :] >= first_key[:, None]) & (key[None, :] <= last_key[:, None])
            scores = tl.where(sees, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1) * (SCALE * LOG2_E))
        weights = tl.exp2(scores * (SCALE * LOG2_E) - new_max[:, None])
        shrink = tl.exp2(running_max - new_max)
        sum_exp = sum_exp * shrink + tl.sum(weights, 1)
        values = tl.load(v + k_offsets, k_mask, 0.0)
        total = total * shrink[:, None] + dot(weights.to(values.dtype), values)
        running_max = new_max

    tl.store(_head(out, head, T, H, D) + q_offsets, total * (1 / sum_exp)[:, None], q_mask)
    lse += (tl.program_id(1).to(tl.int64) * H + head) * T
    tl.store(lse + query, (running_max + tl.log2(sum_exp)) / LOG2_E, query < T)


@triton.jit(do_not_specialize=["T", "W"])
def window_query_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    first: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    d_out: tl.tensor,
    d_lse: tl.tensor,
    d_q: tl.tensor,
    delta: tl.tensor,
    T: tl.int32,
    W: tl.int32,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each tile of queries and head. It also leaves `delta`, which the keys' gradients need."""
    head = tl.program_id(0) % H
    top, query, first_key, last_key = _query_tile(first, T, W, H, QUERIES)
    latest_first = tl.max(first_key)
    q_offsets, q_mask = _tile(query, T, H, D, BLOCK_D)
    queries = tl.load(_head(q, head, T, H, D) + q_offsets, q_mask, 0.0)
    grad = tl.load(_head(d_out, head, T, H, D) + q_offsets, q_mask, 0.0)
    outputs = tl.load(_head(out, head, T, H, D) + q_offsets, q_mask, 0.0)
    by_query = (tl.program_id(1).to(tl.int64) * H + head) * T + query
    log_sum = tl.load(lse + by_query, query < T, 0.0) * LOG2_E
    common = tl.sum(grad.to(tl.float32) * outputs.to(tl.float32), 1) - tl.load(d_lse + by_query, query < T, 0.0)
    tl.store(delta + by_query, common, query < T)
    k = _head(k, head // (H // G), W + T, G, D)
    v = _head(v, head // (H // G), W + T, G, D)

    total = tl.zeros((QUERIES, BLOCK_D), tl.float32)
    for left in range(tl.min(first_key) // KEYS * KEYS, W + tl.minimum(top + QUERIES, T), KEYS):
        key = left + tl.arange(0, KEYS)
        k_offsets, k_mask = _tile(key, W + T, G, D, BLOCK_D)
        keys = tl.load(k + k_offsets, k_mask, 0.0)
        values = tl.load(v + k_offsets, k_mask, 0.0)
        scores = _capped(dot(queries, tl.trans(keys)), SCALE, CAP)
        d_weights = dot(grad, tl.trans(values))
        weights = tl.exp2(scores * (SCALE * LOG2_E) - log_sum[:, None])
        if (left < latest_first) | (left + KEYS > W + top):
            sees = (key[None, :] >= first_key[:, None]) & (key[None, :] <= last_key[:, None])
            weights = tl.where(sees, weights, 0.0)
        d_scores = _through_cap(weights * (d_weights - common[:, None]), scores, SCALE, CAP)
        total += dot(d_scores.to(keys.dtype), keys)

    tl.store(_head(d_q, head, T, H, D) + q_offsets, total * SCALE, q_mask)


@triton.jit(do_not_specialize=["T", "W"])
def window_key_value_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    ends: tl.tensor,
    lse: tl.tensor,
    d_out: tl.tensor,
    delta: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    T: tl.int32,
    W: tl.int32,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each tile of keys and key/value head.

    Scores are laid out as [keys, queries], so that no product needs the transposed result of another.
    """
    R: tl.constexpr = H // G
    group = tl.program_id(0) % G
    left = tl.program_id(0) // G * KEYS
    key = left + tl.arange(0, KEYS)
    end = tl.load(ends + tl.program_id(1) * (W + T) + tl.minimum(key, W + T - 1))
    earliest_end = tl.min(end)
    k_offsets, k_mask = _tile(key, W + T, G, D, BLOCK_D)
    keys = tl.load(_head(k, group, W + T, G, D) + k_offsets, k_mask, 0.0)
    values = tl.load(_head(v, group, W + T, G, D) + k_offsets, k_mask, 0.0)
    q = _head(q, group * R, T, H, D)
    d_out = _head(d_out, group * R, T, H, D)
    lse += (tl.program_id(1).to(tl.int64) * H + group * R) * T
    delta += (tl.program_id(1).to(tl.int64) * H + group * R) * T

    d_keys = tl.zeros((KEYS, BLOCK_D), tl.float32)
    d_values = tl.zeros((KEYS, BLOCK_D), tl.float32)
    begin = tl.maximum(left - W, 0)
    for turn in range(tl.cdiv(tl.max(end) - begin, QUERIES) * R):
        head = turn % R
        top = begin + turn // R * QUERIES
        query = top + tl.arange(0, QUERIES)
        q_offsets, q_mask = _tile(query, T, H, D, BLOCK_D)
        queries = tl.load(q + head * D + q_offsets, q_mask, 0.0)
        grad = tl.load(d_out + head * D + q_offsets, q_mask, 0.0)
        log_sum = tl.load(lse + head * T + query, query < T, 0.0) * LOG2_E
        common = tl.load(delta + head * T + query, query < T, 0.0)
        scores = _capped(dot(keys, tl.trans(queries)), SCALE, CAP)
        d_weights = dot(values, tl.trans(grad))
        weights = tl.exp2(scores * (SCALE * LOG2_E) - log_sum[None, :])
        if (W + top < left + KEYS) | (top + QUERIES > earliest_end):
            sees = (W + query[None, :] >= key[:, None]) & (query[None, :] < end[:, None])
            weights = tl.where(sees, weights, 0.0)
        d_values += dot(weights.to(grad.dtype), grad)
        d_scores = _through_cap(weights * (d_weights - common[None, :]), scores, SCALE, CAP)
        d_keys += dot(d_scores.to(queries.dtype), queries)

    tl.store(_head(d_k, group, W + T, G, D) + k_offsets, d_keys * SCALE, k_mask)
    tl.store(_head(d_v, group, W + T, G, D) + k_offsets, d_values, k_mask)
