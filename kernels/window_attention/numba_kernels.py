"""The Numba kernels of window attention. A call takes a span of one row's queries, and one key/value head.

q, d_out and the outputs are [T, R, d] for the R heads that share the keys; lse and shift are [T, R]. `keys` and
`values` are [S, width], with zeros up to a multiple of LANES columns and for ROWS more keys. A tile of queries meets a
block of keys at a time, so that scores never leave the first-level cache. Queries are columns, one to a vector lane.
"""

from typing import Any

import numpy as np

from longcarry.kernels.common.numba_math import ROWS, exp2, kernel, product
from longcarry.kernels.window_attention.operator import LOG2_E

TILE = 64  # queries
BLOCK = 2048  # numbers in a block of keys

# With these, each kernel is built once, whatever the strides of a call.
BY_QUERY, BY_KEY = "float32[:, :, :]", "float32[:, ::1]"
INPUTS = f"{BY_QUERY}, {BY_KEY}, {BY_KEY}, int64[::1], int64, float32, float32"

f32 = np.float32


@kernel
def _gather(tile: Any, x: Any, begin: int, factor: float) -> None:
    """The queries from number `begin` on, as rows. Past the last, it repeats that one."""
    for c in range(TILE):
        t, head = divmod(min(begin + c, x.shape[0] * x.shape[1] - 1), x.shape[1])
        for i in range(x.shape[2]):
            tile[c, i] = x[t, head, i] * factor


@kernel
def _transpose(columns: Any, rows: Any, factor: float) -> None:
    for i in range(len(columns)):
        for c in range(TILE):
            columns[i, c] = rows[c, i] * factor


@kernel
def _scatter(x: Any, columns: Any, begin: int, factors: Any) -> None:
    for c in range(min(TILE, x.shape[0] * x.shape[1] - begin)):
        t, head = divmod(begin + c, x.shape[1])
        for i in range(x.shape[2]):
            x[t, head, i] = columns[i, c] * factors[c]


@kernel
def _ranges(seen: Any, first: Any, carried: int, members: int, begin: int) -> None:
    """Each query's first and last key."""
    for c in range(TILE):
        t = min((begin + c) // members, len(first) - 1)
        seen[0, c], seen[1, c] = first[t], carried + t


@kernel
def _score(scores: Any, slopes: Any, keys: Any, queries: Any, seen: Any, low: int, cap: Any) -> None:
    """In base 2, and -inf where hidden. With a `cap` above 0, `slopes` gets the derivative of its tanh."""
    product(scores, keys, queries, adding=False)
    if cap:
        for j in range(len(scores)):
            for c in range(TILE):
                fall = exp2(f32(-2 * LOG2_E) * abs(scores[j, c]))
                squashed = np.copysign((f32(1) - fall) / (f32(1) + fall), scores[j, c])
                scores[j, c], slopes[j, c] = cap * squashed, f32(1) - squashed * squashed
    if low < seen[0, -1] or low + len(scores) - 1 > seen[1, 0]:
        for j in range(len(scores)):
            for c in range(TILE):
                scores[j, c] = scores[j, c] if (seen[0, c] <= low + j) & (low + j <= seen[1, c]) else f32(-np.inf)


@kernel
def _round_up(count: int) -> int:
    return -(-count // ROWS) * ROWS


@kernel(f"void({INPUTS}, {BY_QUERY}, {BY_QUERY})")
def forward(
    q: Any, keys: Any, values: Any, first: Any, carried: int, scale: float, cap: Any, out: Any, lse: Any
) -> None:
    width, seen = keys.shape[1], np.empty((2, TILE), np.int64)
    most = _round_up(-(-BLOCK // width))
    rows, queries, sums = np.zeros((TILE, width), f32), np.empty((width, TILE), f32), np.empty((width, TILE), f32)
    room, slopes = np.empty((most, TILE), f32), np.empty((most, TILE), f32)
    tops, totals, fading = np.empty(TILE, f32), np.empty(TILE, f32), np.empty(TILE, f32)
    for begin in range(0, q.shape[0] * q.shape[1], TILE):
        _ranges(seen, first, carried, q.shape[1], begin)
        _gather(rows, q, begin, f32(1))
        _transpose(queries, rows, scale)
        sums[:], tops[:], totals[:] = 0, np.finfo(f32).min, 0
        for low in range(seen[0, 0], seen[1, -1] + 1, most):
            count = min(most, _round_up(seen[1, -1] + 1 - low))
            scores, block = room[:count], slice(low, low + count)
            _score(scores, slopes, keys[block], queries, seen, low, cap)
            for c in range(TILE):
                fading[c] = tops[c]
            for j in range(0, count, ROWS):  # which is 4
                for c in range(TILE):
                    tops[c] = max(max(scores[j, c], scores[j + 1, c]), max(scores[j + 2, c], scores[j + 3, c]), tops[c])
            for c in range(TILE):
                fading[c] = exp2(fading[c] - tops[c])
                totals[c] *= fading[c]
            for j in range(count):
                for c in range(TILE):
                    scores[j, c] = exp2(scores[j, c] - tops[c])
                    totals[c] += scores[j, c]
            for i in range(width):
                for c in range(TILE):
                    sums[i, c] *= fading[c]
            product(sums, values[block].T, scores, adding=True)
        for c in range(TILE):
            queries[0, c], totals[c], fading[c] = tops[c] + np.log2(totals[c]), 1 / totals[c], 1 / LOG2_E
        _scatter(out, sums, begin, totals)
        _scatter(lse, queries, begin, fading)


@kernel(f"void({INPUTS}, {BY_QUERY}, {BY_QUERY}, {BY_QUERY}, {BY_QUERY}, {BY_KEY}, {BY_KEY})")
def backward(
    q: Any, keys: Any, values: Any, first: Any, carried: int, scale: float, cap: Any,
    d_out: Any, lse: Any, shift: Any, d_q: Any, d_keys: Any, d_values: Any,
) -> None:  # fmt: skip
    """Adds to `d_keys` and `d_values`."""
    width, seen = keys.shape[1], np.empty((2, TILE), np.int64)
    most = _round_up(-(-BLOCK // width))
    rows, d_rows = np.zeros((TILE, width), f32), np.zeros((TILE, width), f32)
    queries, grads, d_queries = np.empty((width, TILE), f32), np.empty((width, TILE), f32), np.empty((width, TILE), f32)
    room, d_room, slopes = np.empty((most, TILE), f32), np.empty((most, TILE), f32), np.empty((most, TILE), f32)
    tops, shifts, factors = np.empty(TILE, f32), np.empty(TILE, f32), np.full(TILE, q.shape[2] ** -0.5, f32)
    for begin in range(0, q.shape[0] * q.shape[1], TILE):
        _ranges(seen, first, carried, q.shape[1], begin)
        _gather(rows, q, begin, factors[0])
        _gather(d_rows, d_out, begin, f32(1))
        _gather(tops.reshape(TILE, 1), lse, begin, f32(LOG2_E))
        _gather(shifts.reshape(TILE, 1), shift, begin, f32(1))
        _transpose(queries, rows, scale / factors[0])
        _transpose(grads, d_rows, f32(1))
        tops[q.shape[0] * q.shape[1] - begin :], d_queries[:] = np.inf, 0  # the repeats get no weight
        for low in range(seen[0, 0], seen[1, -1] + 1, most):
            count = min(most, _round_up(seen[1, -1] + 1 - low))
            weights, d_scores, block = room[:count], d_room[:count], slice(low, low + count)
            _score(weights, slopes, keys[block], queries, seen, low, cap)
            product(d_scores, values[block], grads, adding=False)
            for j in range(count):
                for c in range(TILE):
                    weights[j, c] = exp2(weights[j, c] - tops[c])
                    d_scores[j, c] = (d_scores[j, c] + shifts[c]) * weights[j, c]
            if cap:
                d_scores *= slopes[:count]
            product(d_values[block], weights, d_rows, adding=True)
            product(d_keys[block], d_scores, rows, adding=True)
            product(d_queries, keys[block].T, d_scores, adding=True)
        _scatter(d_q, d_queries, begin, factors)
