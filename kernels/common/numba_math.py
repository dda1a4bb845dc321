"""Pieces that the Numba kernels share: threads, a small matrix product, and an exp2 that runs in vectors."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model
from numpy.polynomial import Chebyshev, Polynomial

ROWS, LANES = 4, 16  # eight AVX2 registers of sums, which is what hides a multiply-add's latency

kernel = partial(njit, nogil=True, error_model="numpy", fastmath={"contract"})

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_POWER = tuple(Chebyshev.interpolate(np.exp2, 5, [-0.5, 0.5]).convert(kind=Polynomial).coef.astype(np.float32))
_ROUNDER = np.float32(1.5 * 2**23 + 127)  # a sum with it has x + 127, rounded, in its lowest bits


_pool = cache(ThreadPoolExecutor)


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """On as many threads as torch has. The results come in order, so that their sums repeat to the bit."""
    return _pool(torch.get_num_threads()).map(function, items)


class _Vector(types.Type):
    """LANES floats. Numba's own vectoriser cannot keep several across a loop."""


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_vector = _Vector("vector")


def _address(context: Any, builder: Any, kind: Any, matrix: Any, *index: Any) -> Any:
    return cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, matrix), index)


def _vector_address(context: Any, builder: Any, *place: Any) -> Any:
    return builder.bitcast(_address(context, builder, *place), _VECTOR.as_pointer())


@intrinsic
def _zeros(_: Any) -> Any:
    return _vector(), lambda *_: _VECTOR(None)


@intrinsic
def _load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_vector_address(context, builder, matrix, *values), align=4)

    return _vector(matrix, types.intp, types.intp), build


@intrinsic
def _store(_: Any, vector: Any, adding: Any, matrix: Any, row: Any, column: Any) -> Any:
    def build(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _vector_address(context, builder, matrix, *values[2:])
        total = builder.fadd(values[0], builder.load(address, align=4))
        builder.store(builder.select(values[1], total, values[0]), address, align=4)

    return types.none(_vector, types.boolean, matrix, types.intp, types.intp), build


@intrinsic
def _add_scaled(_: Any, total: Any, vector: Any, matrix: Any, row: Any, column: Any) -> Any:
    """total + vector × matrix[row, column]"""

    def build(context: Any, builder: Any, _: Any, values: Any) -> Any:
        scalar = builder.load(_address(context, builder, matrix, *values[2:]))
        first = builder.insert_element(_VECTOR(None), scalar, ir.IntType(32)(0))
        factor = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))
        return builder.fadd(values[0], builder.fmul(values[1], factor, flags=["contract"]), flags=["contract"])

    return _vector(_vector, _vector, matrix, types.intp, types.intp), build


@kernel
def product(out: Any, a: Any, b: Any, adding: bool) -> None:
    """out = a @ b, or out += a @ b. All are fp32, and `out` has a multiple of ROWS rows and of LANES columns.

    Only `a` may be strided. Nothing is checked.
    """
    for j in range(0, out.shape[1], LANES):
        for i in range(0, out.shape[0], ROWS):
            s0 = s1 = s2 = s3 = _zeros()
            for k in range(b.shape[0]):
                row = _load(b, k, j)
                s0, s1 = _add_scaled(s0, row, a, i, k), _add_scaled(s1, row, a, i + 1, k)
                s2, s3 = _add_scaled(s2, row, a, i + 2, k), _add_scaled(s3, row, a, i + 3, k)
            _store(s0, adding, out, i, j)
            _store(s1, adding, out, i + 1, j)
            _store(s2, adding, out, i + 2, j)
            _store(s3, adding, out, i + 3, j)


@kernel
def exp2(x: Any) -> Any:
    """For x below 127, within 2e-7. Below -64 it is 0, so that no slow subnormal number comes of it."""
    shifted = x + _ROUNDER
    fraction, power = x - (shifted - _ROUNDER), _POWER[5]
    for degree in range(4, -1, -1):
        power = power * fraction + _POWER[degree]
    scale = np.int32(np.float32(shifted).view(np.int32) << 23).view(np.float32)
    return np.float32(0) if x < -64 else power * scale
