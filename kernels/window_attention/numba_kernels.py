"""The Numba kernels of window attention. A call takes a range of one row's tokens, and one key/value head.

q, d_out, out, d_q  [T, R, d], for the R query heads that share the keys
lse, shift          [T, R, 1]
keys, values        [S, width]: padded with zeros to a multiple of VECTOR_WIDTH columns, and by ROWS more rows

As in FlashAttention, a tile of queries meets one block of keys at a time, under an online softmax, so the scores never
leave the first-level cache. A tile's queries are the columns `c` of its scores, so that the inner loops vectorise.
"""

from typing import Any

import numpy as np

from longcarry.kernels.common.numba_math import ROWS, exp2, kernel, product
from longcarry.kernels.window_attention.operator import LOG2_E

TILE = 64  # The queries in a tile. Each head of a token counts as one.
BLOCK = 2048  # The numbers in a block of keys.

# With explicit signatures, each kernel is compiled once, whatever the strides of a call.
PER_QUERY = "float32[:, :, :]"
PER_KEY = "float32[:, ::1]"
INPUTS = f"{PER_QUERY}, {PER_KEY}, {PER_KEY}, int64[::1], int64, float32, float32"

f32 = np.float32


@kernel
def _gather(tile: Any, x: Any, begin: int, factor: float) -> None:
    """Fill the rows of `tile` with x × factor, from query number `begin` on. Rows past the last query repeat it."""
    last = x.shape[0] * x.shape[1] - 1
    for c in range(TILE):
        t, head = divmod(min(begin + c, last), x.shape[1])
        for i in range(x.shape[2]):
            tile[c, i] = x[t, head, i] * factor


@kernel
def _transpose(columns: Any, rows: Any, factor: float) -> None:
    for i in range(len(columns)):
        for c in range(TILE):
            columns[i, c] = rows[c, i] * factor


@kernel
def _scatter(x: Any, columns: Any, begin: int, factors: Any) -> None:
    """Write a tile's columns, each times its factor, into `x` from query number `begin` on."""
    remaining = x.shape[0] * x.shape[1] - begin
    for c in range(min(TILE, remaining)):
        t, head = divmod(begin + c, x.shape[1])
        for i in range(x.shape[2]):
            x[t, head, i] = columns[i, c] * factors[c]


@kernel
def _find_ranges(first_key: Any, last_key: Any, first: Any, carried: int, heads: int, begin: int) -> None:
    """Fill in the first and the last key that each query of a tile sees."""
    for c in range(TILE):
        t = min((begin + c) // heads, len(first) - 1)
        first_key[c] = first[t]
        last_key[c] = carried + t


@kernel
def _score(
    scores: Any, slopes: Any, keys: Any, queries: Any, first_key: Any, last_key: Any, low: int, cap: Any
) -> None:
    """Fill `scores` in base 2 for a block that begins at key number `low`, with -inf where a query does not see a key.

    If `cap` is above 0, the scores are capped, and `slopes` gets the derivative of the cap's tanh.
    """
    product(scores, keys, queries, accumulate=False)
    if cap:
        for j in range(len(scores)):
            for c in range(TILE):
                decay = exp2(f32(-2 * LOG2_E) * abs(scores[j, c]))
                tanh = np.copysign((f32(1) - decay) / (f32(1) + decay), scores[j, c])
                scores[j, c] = cap * tanh
                slopes[j, c] = f32(1) - tanh * tanh
    needs_mask = low < first_key[-1] or low + len(scores) - 1 > last_key[0]
    if needs_mask:
        for j in range(len(scores)):
            for c in range(TILE):
                visible = (first_key[c] <= low + j) & (low + j <= last_key[c])
                scores[j, c] = scores[j, c] if visible else f32(-np.inf)


@kernel
def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@kernel
def _round_up(count: int) -> int:
    """Round up to a multiple of ROWS, which `product` needs."""
    return _ceil_div(count, ROWS) * ROWS


@kernel(f"void({INPUTS}, {PER_QUERY}, {PER_QUERY})")
def forward(
    q: Any, keys: Any, values: Any, first: Any, carried: int, scale: float, cap: Any, out: Any, lse: Any
) -> None:
    width = keys.shape[1]
    block_size = _round_up(_ceil_div(BLOCK, width))
    first_key = np.empty(TILE, np.int64)
    last_key = np.empty(TILE, np.int64)
    query_rows = np.zeros((TILE, width), f32)
    queries = np.empty((width, TILE), f32)
    weighted_values = np.empty((width, TILE), f32)
    score_buffer = np.empty((block_size, TILE), f32)
    slopes = np.empty((block_size, TILE), f32)
    running_max = np.empty(TILE, f32)
    sum_exp = np.empty(TILE, f32)
    rescale = np.empty(TILE, f32)
    inverse_sum = np.empty(TILE, f32)
    log2_sum = np.empty((1, TILE), f32)
    to_base_e = np.full(TILE, 1 / LOG2_E, f32)

    for begin in range(0, q.shape[0] * q.shape[1], TILE):
        _find_ranges(first_key, last_key, first, carried, q.shape[1], begin)
        _gather(query_rows, q, begin, f32(1))
        _transpose(queries, query_rows, scale)
        weighted_values[:] = 0
        running_max[:] = np.finfo(f32).min
        sum_exp[:] = 0
        end = last_key[-1] + 1
        for low in range(first_key[0], end, block_size):
            count = min(block_size, _round_up(end - low))
            block = slice(low, low + count)
            scores = score_buffer[:count]
            _score(scores, slopes, keys[block], queries, first_key, last_key, low, cap)

            # Raise each query's maximum, and work out the factor that puts its earlier sums on the new scale.
            for c in range(TILE):
                rescale[c] = running_max[c]
            for j in range(0, count, ROWS):  # The body is written out for ROWS = 4.
                for c in range(TILE):
                    upper = max(scores[j, c], scores[j + 1, c])
                    lower = max(scores[j + 2, c], scores[j + 3, c])
                    running_max[c] = max(upper, lower, running_max[c])
            for c in range(TILE):
                rescale[c] = exp2(rescale[c] - running_max[c])
                sum_exp[c] *= rescale[c]

            for j in range(count):
                for c in range(TILE):
                    scores[j, c] = exp2(scores[j, c] - running_max[c])
                    sum_exp[c] += scores[j, c]
            for i in range(width):
                for c in range(TILE):
                    weighted_values[i, c] *= rescale[c]
            product(weighted_values, values[block].T, scores, accumulate=True)

        for c in range(TILE):
            log2_sum[0, c] = running_max[c] + np.log2(sum_exp[c])
            inverse_sum[c] = 1 / sum_exp[c]
        _scatter(out, weighted_values, begin, inverse_sum)
        _scatter(lse, log2_sum, begin, to_base_e)


@kernel(f"void({INPUTS}, {PER_QUERY}, {PER_QUERY}, {PER_QUERY}, {PER_QUERY}, {PER_KEY}, {PER_KEY})")
def backward(
    q: Any,
    keys: Any,
    values: Any,
    first: Any,
    carried: int,
    scale: float,
    cap: Any,
    d_out: Any,
    lse: Any,
    shift: Any,
    d_q: Any,
    d_keys: Any,
    d_values: Any,
) -> None:
    """Fill `d_q`, and add to `d_keys` and `d_values`. The attention weights are recomputed from `lse`."""
    query_count = q.shape[0] * q.shape[1]
    width = keys.shape[1]
    block_size = _round_up(_ceil_div(BLOCK, width))
    first_key = np.empty(TILE, np.int64)
    last_key = np.empty(TILE, np.int64)
    query_rows = np.zeros((TILE, width), f32)
    grad_rows = np.zeros((TILE, width), f32)
    queries = np.empty((width, TILE), f32)
    grads = np.empty((width, TILE), f32)
    d_queries = np.empty((width, TILE), f32)
    weight_buffer = np.empty((block_size, TILE), f32)
    d_score_buffer = np.empty((block_size, TILE), f32)
    slopes = np.empty((block_size, TILE), f32)
    log2_sum = np.empty(TILE, f32)
    shifts = np.empty(TILE, f32)
    inverse_root = np.full(TILE, q.shape[2] ** -0.5, f32)  # This is 1 / √d, once for each query.

    for begin in range(0, query_count, TILE):
        _find_ranges(first_key, last_key, first, carried, q.shape[1], begin)
        _gather(query_rows, q, begin, inverse_root[0])
        _gather(grad_rows, d_out, begin, f32(1))
        _gather(log2_sum.reshape(TILE, 1), lse, begin, f32(LOG2_E))
        _gather(shifts.reshape(TILE, 1), shift, begin, f32(1))
        _transpose(queries, query_rows, scale / inverse_root[0])
        _transpose(grads, grad_rows, f32(1))
        log2_sum[query_count - begin :] = np.inf  # This gives a weight of 0 to the repeats that fill the last tile.
        d_queries[:] = 0
        end = last_key[-1] + 1
        for low in range(first_key[0], end, block_size):
            count = min(block_size, _round_up(end - low))
            block = slice(low, low + count)
            weights = weight_buffer[:count]
            d_scores = d_score_buffer[:count]
            _score(weights, slopes, keys[block], queries, first_key, last_key, low, cap)
            product(d_scores, values[block], grads, accumulate=False)
            for j in range(count):
                for c in range(TILE):
                    weights[j, c] = exp2(weights[j, c] - log2_sum[c])
                    d_scores[j, c] = (d_scores[j, c] + shifts[c]) * weights[j, c]
            if cap:
                d_scores *= slopes[:count]
            product(d_values[block], weights, grad_rows, accumulate=True)
            product(d_keys[block], d_scores, query_rows, accumulate=True)
            product(d_queries, keys[block].T, d_scores, accumulate=True)
        _scatter(d_q, d_queries, begin, inverse_root)
