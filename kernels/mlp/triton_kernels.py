"""The two matrix products of the MLP that have SwiGLU in their epilogues. operators.py launches them.

Each multiplies N tokens of width D into a result of width INNER. A program takes one tile of the result after another.
The tensors come as descriptors, which read zeros and drop writes beyond their edges.
"""

import triton
import triton.language as tl

from longcarry.kernels.common.triton_math import exp, reciprocal

BAND = tl.constexpr(8)  # Programs go down a band of this many tiles first, so that their inputs stay in the L2 cache.


@triton.jit
def _corner(tile: tl.int32, N: tl.int32, INNER: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """The first token and the first column of a tile."""
    tiles_in_band = BAND * tl.cdiv(INNER, COLUMNS)
    top = tile // tiles_in_band * BAND
    height = tl.minimum(tl.cdiv(N, TOKENS) - top, BAND)
    place = tile % tiles_in_band
    return (top + place % height) * TOKENS, place // height * COLUMNS


@triton.jit(do_not_specialize=["N"])
def swiglu_forward(
    x: tl.tensor_descriptor,
    W_both: tl.tensor_descriptor,
    gate: tl.tensor_descriptor,
    hidden: tl.tensor_descriptor,
    units: tl.tensor,
    N: tl.int32,
    D: tl.constexpr,
    INNER: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LEAST_GATE: tl.constexpr,
) -> None:
    """`W_both` is [2, INNER, D]. If the factors are in fp8, `units` holds the unit of each token's products.

    One product gives both halves. With two accumulators, ptxas would wait for each instruction of the tensor cores.
    """
    tiles = tl.cdiv(N, TOKENS) * tl.cdiv(INNER, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        token, column = _corner(tile, N, INNER, TOKENS, COLUMNS)
        both = tl.zeros((TOKENS, 2 * COLUMNS), tl.float32)
        for depth in range(0, D, DEPTH):
            weights = W_both.load([0, column, depth]).reshape(2 * COLUMNS, DEPTH)
            both = tl.dot(x.load([token, depth]), weights.T, both)
        g, up = both.reshape(TOKENS, 2, COLUMNS).permute(0, 2, 1).split()
        if units is not None:
            unit = tl.load(units + tl.minimum(token + tl.arange(0, TOKENS), N - 1))[:, None]
            g *= unit
            up *= unit
        g = tl.where(tl.abs(g) < LEAST_GATE, LEAST_GATE, g)
        gate.store([token, column], g.to(gate.dtype))
        hidden.store([token, column], (g * reciprocal(1 + exp(g, -1)) * up).to(hidden.dtype))


@triton.jit
def _store(
    plain: tl.tensor_descriptor, transposed: tl.tensor_descriptor, token: tl.int32, column: tl.int32, values: tl.tensor
) -> None:
    values = values.to(plain.dtype)
    plain.store([token, column], values)
    if transposed is not None:
        transposed.store([column, token], values.T)


@triton.jit(do_not_specialize=["N"])
def swiglu_backward(
    d_out: tl.tensor_descriptor,
    W_down: tl.tensor_descriptor,
    gate: tl.tensor_descriptor,
    hidden: tl.tensor_descriptor,
    d_gate: tl.tensor_descriptor,
    d_up: tl.tensor_descriptor,
    d_gate_transposed: tl.tensor_descriptor,
    d_up_transposed: tl.tensor_descriptor,
    unit: tl.tensor,
    N: tl.int32,
    D: tl.constexpr,
    INNER: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """With a `unit`, the gradients are written in fp8 and in its multiples, both plain and transposed."""
    scale = 1.0 if unit is None else 1 / tl.load(unit)
    tiles = tl.cdiv(N, TOKENS) * tl.cdiv(INNER, COLUMNS)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        token, column = _corner(tile, N, INNER, TOKENS, COLUMNS)
        d_hidden = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for depth in range(0, D, DEPTH):
            d_hidden = tl.dot(d_out.load([token, depth]), W_down.load([depth, column]), d_hidden)
        d_hidden *= scale
        g = gate.load([token, column]).to(tl.float32)
        sigmoid = reciprocal(1 + exp(g, -1))
        _store(d_up, d_up_transposed, token, column, d_hidden * g * sigmoid)
        h = hidden.load([token, column]).to(tl.float32)
        _store(d_gate, d_gate_transposed, token, column, d_hidden * (h / g + h * (1 - sigmoid)))
