"""The Triton kernels of linear attention.

In every kernel, a program takes one tile of tokens and one of the G key/value heads. It loops over the R = H / G query
heads that share that head. D is a head's size, and BLOCK is D rounded up to a size that `tl.dot` accepts. The sums are
a matrix, Σ v φ(k)ᵀ, followed by the normaliser, Σ φ(k).

No result of a `tl.dot` is transposed, because that has been miscompiled on Hopper. Where the transpose is needed, it is
computed as a product of its own.
"""

import triton
import triton.language as tl

from longcarry.kernels import linear_attention
from longcarry.kernels.common.triton_math import dot, exp

EPS = tl.constexpr(linear_attention.EPS)


@triton.jit
def _locate(starts: tl.tensor, T: tl.int32, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This tile's tokens, which of them exist, and each one's document. Document 0 began before the tile."""
    tiles = tl.cdiv(T, TILE)
    t = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    token = (tl.program_id(0) // tiles).to(tl.int64) * T + t
    present = t < T
    document = tl.cumsum(tl.load(starts + token, present, 0).to(tl.int32), 0)
    return token, present, document


@triton.jit
def _vector_offsets(
    vector: tl.tensor, present: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets and the mask of the D-wide vectors with these indices."""
    column = tl.arange(0, BLOCK)[None, :]
    return vector[:, None] * D + column, present[:, None] & (column < D)


@triton.jit
def _load_phi(x: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load vectors and apply the feature map, elu + 1. The result is 0 outside the mask."""
    raw = tl.load(x + offsets, mask, 0.0)
    upcast = raw.to(tl.float32)
    phi = tl.where(upcast > 0, upcast + 1, exp(upcast))
    return tl.where(mask, phi, 0.0).to(raw.dtype)


@triton.jit
def _sums_pointers(sums: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The pointers and the mask of this program's matrix, and then those of its normaliser."""
    base = sums + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * ((D + 1) * D)
    index = tl.arange(0, BLOCK)
    offsets, mask = _vector_offsets(index, index < D, D, BLOCK)
    return base + offsets, mask, base + D * D + index, index < D


@triton.jit
def _load_sums(sums: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    matrix_pointers, matrix_mask, normaliser_pointers, normaliser_mask = _sums_pointers(sums, D, BLOCK)
    matrix = tl.load(matrix_pointers, matrix_mask, 0.0)
    normaliser = tl.load(normaliser_pointers, normaliser_mask, 0.0)[None, :]
    return matrix, normaliser


@triton.jit
def _store_sums(
    sums: tl.tensor, matrix: tl.tensor, normaliser: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    matrix_pointers, matrix_mask, normaliser_pointers, normaliser_mask = _sums_pointers(sums, D, BLOCK)
    tl.store(matrix_pointers, matrix, matrix_mask)
    tl.store(normaliser_pointers, normaliser, normaliser_mask)


@triton.jit
def _load_tile(
    k: tl.tensor,
    v: tl.tensor,
    token: tl.tensor,
    present: tl.tensor,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The indices of this program's key vectors, φ of those keys, and the values."""
    kv_head = token * G + tl.program_id(1)
    offsets, mask = _vector_offsets(kv_head, present, D, BLOCK)
    keys = _load_phi(k, offsets, mask)
    values = tl.load(v + offsets, mask, 0.0)
    return kv_head, keys, values


@triton.jit
def _causal_mask(document: tl.tensor, KEY_AXIS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Which of a tile's queries sees which of its keys. The keys run along KEY_AXIS."""
    index = tl.arange(0, TILE)
    earlier = tl.expand_dims(index, 1 - KEY_AXIS) <= tl.expand_dims(index, KEY_AXIS)
    return (document[:, None] == document[None, :]) & earlier


@triton.jit(do_not_specialize=["T"])
def tile_sums(
    k: tl.tensor,
    v: tl.tensor,
    starts: tl.tensor,
    added: tl.tensor,
    kept: tl.tensor,
    T: tl.int32,
    G: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """What a tile's last document adds to the sums, and how much of them it keeps: 0 if it has a start, or else 1."""
    token, present, document = _locate(starts, T, TILE)
    last_document = tl.max(document, 0)
    offsets, mask = _vector_offsets(token * G + tl.program_id(1), present & (document == last_document), D, BLOCK)
    keys = _load_phi(k, offsets, mask)
    values = tl.load(v + offsets, mask, 0.0)
    matrix = dot(tl.trans(values), keys)
    normaliser = tl.sum(keys.to(tl.float32), 0)
    _store_sums(added, matrix, normaliser, D, BLOCK)
    tl.store(kept + tl.program_id(0), tl.where(last_document > 0, 0.0, 1.0), tl.program_id(1) == 0)


@triton.jit(do_not_specialize=["T"])
def tile_outputs(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    starts: tl.tensor,
    entering: tl.tensor,
    out: tl.tensor,
    denominators: tl.tensor,
    T: tl.int32,
    G: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each output is masked attention within the tile, plus what the sums that entered the tile contribute."""
    token, present, document = _locate(starts, T, TILE)
    kv_head, keys, values = _load_tile(k, v, token, present, G, D, BLOCK)
    matrix, normaliser = _load_sums(entering, D, BLOCK)
    matrix = matrix.to(keys.dtype)
    for head_in_group in range(R):
        head = kv_head * R + head_in_group
        offsets, mask = _vector_offsets(head, present, D, BLOCK)
        queries = _load_phi(q, offsets, mask)
        numerator = tl.where(document[:, None] == 0, dot(queries, tl.trans(matrix)), 0.0)
        visible = _causal_mask(document, 1, TILE)
        weights = tl.where(visible, dot(queries, tl.trans(keys)), 0.0).to(keys.dtype)
        from_sums = tl.where(document == 0, tl.sum(queries.to(tl.float32) * normaliser, 1), 0.0)
        denominator = tl.sum(weights.to(tl.float32), 1) + from_sums + EPS
        numerator += dot(weights, values)
        tl.store(out + offsets, numerator * (1 / denominator)[:, None], mask)
        tl.store(denominators + head, denominator, present)


@triton.jit
def _d_numerator(
    d_out: tl.tensor, denominators: tl.tensor, head: tl.tensor, present: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    raw = tl.load(d_out + offsets, mask, 0.0)
    return (raw.to(tl.float32) * (1 / tl.load(denominators + head, present, 1.0))[:, None]).to(raw.dtype)


# A query's gradient has one term from the numerator and one from the denominator. Whatever the values have in common
# cancels between the two, and deep in a document the remainder is small enough to be lost to rounding. Two things keep
# it accurate. The denominator's gradient is built from the same products as the numerator's, and not from the rounded
# output. And the mean value is taken out of the entering sums before they are rounded to the inputs' dtype.
@triton.jit
def _load_centred(sums: tl.tensor, like: tl.tensor, D: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The matrix without the mean value, in the dtype of `like`, and then the normaliser and that mean."""
    matrix, normaliser = _load_sums(sums, D, BLOCK)
    mean = tl.sum(matrix, 1) / (tl.sum(normaliser) + EPS)
    centred = (matrix - mean[:, None] * normaliser).to(like.dtype)
    return centred, normaliser, mean[None, :]


@triton.jit(do_not_specialize=["T"])
def denominator_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    starts: tl.tensor,
    entering: tl.tensor,
    denominators: tl.tensor,
    d_out: tl.tensor,
    d_denominators: tl.tensor,
    T: tl.int32,
    G: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The denominators' gradient. It has a kernel of its own, because `query_gradients` has no registers to spare."""
    token, present, document = _locate(starts, T, TILE)
    kv_head, keys, values = _load_tile(k, v, token, present, G, D, BLOCK)
    matrix, normaliser, mean = _load_centred(entering, keys, D, BLOCK)
    for head_in_group in range(R):
        head = kv_head * R + head_in_group
        offsets, mask = _vector_offsets(head, present, D, BLOCK)
        queries = _load_phi(q, offsets, mask)
        d_numerator = _d_numerator(d_out, denominators, head, present, offsets, mask)
        from_sums = dot(d_numerator, matrix) + tl.sum(d_numerator.to(tl.float32) * mean, 1)[:, None] * normaliser
        total = tl.where(document == 0, tl.sum(queries.to(tl.float32) * from_sums, 1), 0.0)
        visible = _causal_mask(document, 1, TILE)
        # The weights are rounded as they were for the denominator.
        weights = tl.where(visible, dot(queries, tl.trans(keys)), 0.0).to(keys.dtype)
        total += tl.sum(weights.to(tl.float32) * dot(d_numerator, tl.trans(values)), 1)
        tl.store(d_denominators + head, -total / tl.load(denominators + head, present, 1.0), present)


@triton.jit(do_not_specialize=["T"])
def query_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    starts: tl.tensor,
    entering: tl.tensor,
    denominators: tl.tensor,
    d_out: tl.tensor,
    d_denominators: tl.tensor,
    d_q: tl.tensor,
    d_entering: tl.tensor,
    T: tl.int32,
    G: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The queries' gradient, and the gradient that the tile's own queries send to the sums that entered it."""
    token, present, document = _locate(starts, T, TILE)
    kv_head, keys, values = _load_tile(k, v, token, present, G, D, BLOCK)
    matrix, normaliser, mean = _load_centred(entering, keys, D, BLOCK)
    for head_in_group in range(R):
        head = kv_head * R + head_in_group
        offsets, mask = _vector_offsets(head, present, D, BLOCK)
        d_numerator = _d_numerator(d_out, denominators, head, present, offsets, mask)
        d_denominator = tl.load(d_denominators + head, present, 0.0)[:, None]
        visible = _causal_mask(document, 1, TILE)
        d_weights = tl.where(visible, dot(d_numerator, tl.trans(values)) + d_denominator, 0.0).to(keys.dtype)
        uncancelled = tl.sum(d_numerator.to(tl.float32) * mean, 1)[:, None] + d_denominator
        d_queries = tl.where(document[:, None] == 0, dot(d_numerator, matrix) + uncancelled * normaliser, 0.0)
        d_queries += dot(d_weights, keys)
        # The derivative of φ is min(φ, 1).
        tl.store(d_q + offsets, d_queries * tl.minimum(_load_phi(q, offsets, mask).to(tl.float32), 1.0), mask)

    # Only document 0 read the entering sums. Their gradient has its own loop, because in the one above it would spill.
    present &= document == 0
    d_matrix = tl.zeros((BLOCK, BLOCK), tl.float32)
    d_normaliser = tl.zeros((BLOCK,), tl.float32)
    for head_in_group in range(R):
        head = kv_head * R + head_in_group
        offsets, mask = _vector_offsets(head, present, D, BLOCK)
        queries = _load_phi(q, offsets, mask)
        d_numerator = _d_numerator(d_out, denominators, head, present, offsets, mask)
        d_matrix += dot(tl.trans(d_numerator), queries)
        d_normaliser += tl.sum(queries.to(tl.float32) * tl.load(d_denominators + head, present, 0.0)[:, None], 0)
    _store_sums(d_entering, d_matrix, d_normaliser, D, BLOCK)


@triton.jit(do_not_specialize=["T"])
def key_value_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    starts: tl.tensor,
    denominators: tl.tensor,
    d_out: tl.tensor,
    d_denominators: tl.tensor,
    d_leaving: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    T: tl.int32,
    G: tl.constexpr,
    R: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Keys and values get a gradient from the tile's own queries, and from later tiles through the leaving sums."""
    token, present, document = _locate(starts, T, TILE)
    kv_head, keys, values = _load_tile(k, v, token, present, G, D, BLOCK)
    d_matrix, d_normaliser = _load_sums(d_leaving, D, BLOCK)
    d_matrix = d_matrix.to(keys.dtype)
    in_last_document = (document == tl.max(document, 0))[:, None]
    d_keys = tl.where(in_last_document, dot(values, d_matrix) + d_normaliser, 0.0)
    d_values = tl.where(in_last_document, dot(keys, tl.trans(d_matrix)), 0.0)
    for head_in_group in range(R):
        head = kv_head * R + head_in_group
        offsets, mask = _vector_offsets(head, present, D, BLOCK)
        queries = _load_phi(q, offsets, mask)
        d_numerator = _d_numerator(d_out, denominators, head, present, offsets, mask)
        visible = _causal_mask(document, 0, TILE)  # It is [keys, queries] here.
        d_values += dot(tl.where(visible, dot(keys, tl.trans(queries)), 0.0).to(keys.dtype), d_numerator)
        d_weights = dot(values, tl.trans(d_numerator)) + tl.load(d_denominators + head, present, 0.0)[None, :]
        d_keys += dot(tl.where(visible, d_weights, 0.0).to(keys.dtype), queries)
    offsets, mask = _vector_offsets(kv_head, present, D, BLOCK)
    tl.store(d_k + offsets, d_keys * tl.minimum(keys.to(tl.float32), 1.0), mask)
    tl.store(d_v + offsets, d_values, mask)
