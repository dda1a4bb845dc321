"""The Triton kernels of linear attention.

Each gives one program a tile of tokens and a key/value head, whose query heads it visits in turn.
No result of a `tl.dot` is transposed: that has been miscompiled on Hopper, so such products are computed directly.
"""

import triton
import triton.language as tl

from longcarry.kernels import linear_attention
from longcarry.kernels.common.triton_math import dot, exp

EPS = tl.constexpr(linear_attention.EPS)


@triton.jit
def _locate(starts: tl.tensor, T: tl.int32, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This tile's tokens, which of them exist, and their documents, 0 being one begun before the tile."""
    tiles = tl.cdiv(T, TILE)
    t = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    token = (tl.program_id(0) // tiles).to(tl.int64) * T + t
    return token, t < T, tl.cumsum(tl.load(starts + token, t < T, 0).to(tl.int32), 0)


@triton.jit
def _cells(vector: tl.tensor, present: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Offsets and mask of the given D-wide vectors."""
    column = tl.arange(0, BLOCK)[None, :]
    return vector[:, None] * D + column, present[:, None] & (column < D)


@triton.jit
def _phi(x: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    raw = tl.load(x + at, inside, 0.0)
    wide = raw.to(tl.float32)
    return tl.where(inside, tl.where(wide > 0, wide + 1, exp(wide)), 0.0).to(raw.dtype)


@triton.jit
def _sums_at(sums: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Pointers and masks of this program's matrix and normaliser."""
    base = sums + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * ((D + 1) * D)
    index = tl.arange(0, BLOCK)
    at, inside = _cells(index, index < D, D, BLOCK)
    return base + at, inside, base + D * D + index, index < D


@triton.jit
def _load_sums(sums: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    matrix, in_matrix, normaliser, in_normaliser = _sums_at(sums, D, BLOCK)
    return tl.load(matrix, in_matrix, 0.0), tl.load(normaliser, in_normaliser, 0.0)[None, :]


@triton.jit
def _store_sums(
    sums: tl.tensor, matrix: tl.tensor, normaliser: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    matrix_at, in_matrix, normaliser_at, in_normaliser = _sums_at(sums, D, BLOCK)
    tl.store(matrix_at, matrix, in_matrix)
    tl.store(normaliser_at, normaliser, in_normaliser)


@triton.jit
def _load_tile(
    k: tl.tensor, v: tl.tensor, token: tl.tensor, present: tl.tensor,
    G: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The numbers of this program's key vectors, φ of those, and the values."""
    group = token * G + tl.program_id(1)
    at, inside = _cells(group, present, D, BLOCK)
    return group, _phi(k, at, inside), tl.load(v + at, inside, 0.0)


@triton.jit
def _sees(document: tl.tensor, KEY_AXIS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Which of a tile's queries sees which of its keys."""
    index = tl.arange(0, TILE)
    earlier = tl.expand_dims(index, 1 - KEY_AXIS) <= tl.expand_dims(index, KEY_AXIS)
    return (document[:, None] == document[None, :]) & earlier


@triton.jit(do_not_specialize=["T"])
def tile_sums(
    k: tl.tensor, v: tl.tensor, starts: tl.tensor, added: tl.tensor, kept: tl.tensor,
    T: tl.int32, G: tl.constexpr, R: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """What each tile's last document adds to the sums, and what is kept of them: 0 after a start, or else 1."""
    token, present, document = _locate(starts, T, TILE)
    last = tl.max(document, 0)
    at, inside = _cells(token * G + tl.program_id(1), present & (document == last), D, BLOCK)
    keys = _phi(k, at, inside)
    _store_sums(added, dot(tl.trans(tl.load(v + at, inside, 0.0)), keys), tl.sum(keys.to(tl.float32), 0), D, BLOCK)
    tl.store(kept + tl.program_id(0), tl.where(last > 0, 0.0, 1.0), tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["T"])
def tile_outputs(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, starts: tl.tensor, before: tl.tensor,
    out: tl.tensor, denominators: tl.tensor,
    T: tl.int32, G: tl.constexpr, R: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token, present, document = _locate(starts, T, TILE)
    group, keys, values = _load_tile(k, v, token, present, G, D, BLOCK)
    matrix, normaliser = _load_sums(before, D, BLOCK)
    matrix = matrix.to(keys.dtype)
    for member in range(R):
        head = group * R + member
        at, inside = _cells(head, present, D, BLOCK)
        queries = _phi(q, at, inside)
        numerator = tl.where(document[:, None] == 0, dot(queries, tl.trans(matrix)), 0.0)
        seen = _sees(document, 1, TILE)
        weights = tl.where(seen, dot(queries, tl.trans(keys)), 0.0).to(keys.dtype)
        carried = tl.where(document == 0, tl.sum(queries.to(tl.float32) * normaliser, 1), 0.0)
        denominator = tl.sum(weights.to(tl.float32), 1) + carried + EPS
        numerator += dot(weights, values)
        tl.store(out + at, numerator * (1 / denominator)[:, None], inside)
        tl.store(denominators + head, denominator, present)


@triton.jit
def _d_numerator(
    d_out: tl.tensor, denominators: tl.tensor, head: tl.tensor, present: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    raw = tl.load(d_out + at, inside, 0.0)
    return (raw.to(tl.float32) * (1 / tl.load(denominators + head, present, 1.0))[:, None]).to(raw.dtype)


# Whatever the values have in common cancels between numerator and denominator, and deep in a document little else is
# left of the queries' gradient. So the denominator's gradient comes from the very products that the numerator's does,
# not from the rounded output, and the carried sums lose their mean value before they are rounded.
@triton.jit
def _load_centred(sums: tl.tensor, like: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    matrix, normaliser = _load_sums(sums, D, BLOCK)
    mean = tl.sum(matrix, 1) / (tl.sum(normaliser) + EPS)
    return (matrix - mean[:, None] * normaliser).to(like.dtype), normaliser, mean[None, :]


@triton.jit(do_not_specialize=["T"])
def denominator_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, starts: tl.tensor, before: tl.tensor,
    denominators: tl.tensor, d_out: tl.tensor, d_denominators: tl.tensor,
    T: tl.int32, G: tl.constexpr, R: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """A kernel of its own, because `query_gradients` has no registers to spare."""
    token, present, document = _locate(starts, T, TILE)
    group, keys, values = _load_tile(k, v, token, present, G, D, BLOCK)
    matrix, normaliser, mean = _load_centred(before, keys, D, BLOCK)
    for member in range(R):
        head = group * R + member
        at, inside = _cells(head, present, D, BLOCK)
        queries, d_numerator = _phi(q, at, inside), _d_numerator(d_out, denominators, head, present, at, inside)
        carried = dot(d_numerator, matrix) + tl.sum(d_numerator.to(tl.float32) * mean, 1)[:, None] * normaliser
        total = tl.where(document == 0, tl.sum(queries.to(tl.float32) * carried, 1), 0.0)
        seen = _sees(document, 1, TILE)
        weights = tl.where(seen, dot(queries, tl.trans(keys)), 0.0).to(keys.dtype)  # rounded as in the denominator
        total += tl.sum(weights.to(tl.float32) * dot(d_numerator, tl.trans(values)), 1)
        tl.store(d_denominators + head, -total / tl.load(denominators + head, present, 1.0), present)


@triton.jit(do_not_specialize=["T"])
def query_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, starts: tl.tensor, before: tl.tensor,
    denominators: tl.tensor, d_out: tl.tensor, d_denominators: tl.tensor, d_q: tl.tensor, d_before: tl.tensor,
    T: tl.int32, G: tl.constexpr, R: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Also the gradient that the tile's own queries send to the sums that entered it."""
    token, present, document = _locate(starts, T, TILE)
    group, keys, values = _load_tile(k, v, token, present, G, D, BLOCK)
    matrix, normaliser, mean = _load_centred(before, keys, D, BLOCK)
    for member in range(R):
        head = group * R + member
        at, inside = _cells(head, present, D, BLOCK)
        d_numerator = _d_numerator(d_out, denominators, head, present, at, inside)
        d_denominator = tl.load(d_denominators + head, present, 0.0)[:, None]
        seen = _sees(document, 1, TILE)
        d_weights = tl.where(seen, dot(d_numerator, tl.trans(values)) + d_denominator, 0.0).to(keys.dtype)
        left = tl.sum(d_numerator.to(tl.float32) * mean, 1)[:, None] + d_denominator
        d_queries = tl.where(document[:, None] == 0, dot(d_numerator, matrix) + left * normaliser, 0.0)
        d_queries += dot(d_weights, keys)
        tl.store(d_q + at, d_queries * tl.minimum(_phi(q, at, inside).to(tl.float32), 1.0), inside)  # φ' = min(φ, 1)

    present &= document == 0
    d_matrix, d_normaliser = tl.zeros((BLOCK, BLOCK), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for member in range(R):  # in the loop above, these sums would spill
        head = group * R + member
        at, inside = _cells(head, present, D, BLOCK)
        queries = _phi(q, at, inside)
        d_matrix += dot(tl.trans(_d_numerator(d_out, denominators, head, present, at, inside)), queries)
        d_normaliser += tl.sum(queries.to(tl.float32) * tl.load(d_denominators + head, present, 0.0)[:, None], 0)
    _store_sums(d_before, d_matrix, d_normaliser, D, BLOCK)


@triton.jit(do_not_specialize=["T"])
def key_value_gradients(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, starts: tl.tensor, denominators: tl.tensor, d_out: tl.tensor,
    d_denominators: tl.tensor, d_after: tl.tensor, d_k: tl.tensor, d_v: tl.tensor,
    T: tl.int32, G: tl.constexpr, R: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    token, present, document = _locate(starts, T, TILE)
    group, keys, values = _load_tile(k, v, token, present, G, D, BLOCK)
    d_matrix, d_normaliser = _load_sums(d_after, D, BLOCK)
    d_matrix = d_matrix.to(keys.dtype)
    lasts = (document == tl.max(document, 0))[:, None]
    d_keys = tl.where(lasts, dot(values, d_matrix) + d_normaliser, 0.0)
    d_values = tl.where(lasts, dot(keys, tl.trans(d_matrix)), 0.0)
    for member in range(R):
        head = group * R + member
        at, inside = _cells(head, present, D, BLOCK)
        queries = _phi(q, at, inside)
        d_numerator = _d_numerator(d_out, denominators, head, present, at, inside)
        seen = _sees(document, 0, TILE)  # keys by queries
        d_values += dot(tl.where(seen, dot(keys, tl.trans(queries)), 0.0).to(keys.dtype), d_numerator)
        d_weights = dot(values, tl.trans(d_numerator)) + tl.load(d_denominators + head, present, 0.0)[None, :]
        d_keys += dot(tl.where(seen, d_weights, 0.0).to(keys.dtype), queries)
    at, inside = _cells(group, present, D, BLOCK)
    tl.store(d_k + at, d_keys * tl.minimum(keys.to(tl.float32), 1.0), inside)
    tl.store(d_v + at, d_values, inside)
