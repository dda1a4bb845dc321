"""Pieces that the Numba kernels share: threads, a small matrix product, and an exp2 that vectorises.

Numba's own vectoriser cannot keep several vectors in registers across a loop, which a fast matrix product needs. So
this file gives Numba a vector type. Each `@intrinsic` is an operation on that type: it returns its signature, and a
function that emits its LLVM code.
"""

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

# `product` sums ROWS × VECTOR_WIDTH numbers at a time. They fill eight AVX2 registers, which is enough to hide the
# latency of a multiply-add.
ROWS = 4
VECTOR_WIDTH = 16

kernel = partial(njit, nogil=True, error_model="numpy", fastmath={"contract"})

_LLVM_VECTOR = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)
# The coefficients of a polynomial of degree 5 that approximates 2^x between -0.5 and 0.5.
_EXP2_TERMS = tuple(Chebyshev.interpolate(np.exp2, 5, [-0.5, 0.5]).convert(kind=Polynomial).coef.astype(np.float32))
# In fp32, x + _ROUNDER has no bits for a fraction. Its lowest bits hold round(x) + 127, the exponent of 2^round(x).
_ROUNDER = np.float32(1.5 * 2**23 + 127)

_pool = cache(ThreadPoolExecutor)


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`, on as many threads as torch has. The results come in order, so that sums of them repeat to the bit."""
    return _pool(torch.get_num_threads()).map(function, items)


class _Vector(types.Type):
    """Numba's type for VECTOR_WIDTH floats in registers."""


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


_vector = _Vector("vector")


def _address(context: Any, builder: Any, matrix_type: Any, matrix: Any, row: Any, column: Any) -> Any:
    array = context.make_array(matrix_type)(context, builder, matrix)
    return cgutils.get_item_pointer(context, builder, matrix_type, array, (row, column))


def _vector_address(context: Any, builder: Any, matrix_type: Any, matrix: Any, row: Any, column: Any) -> Any:
    address = _address(context, builder, matrix_type, matrix, row, column)
    return builder.bitcast(address, _LLVM_VECTOR.as_pointer())


@intrinsic
def _zeros(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _LLVM_VECTOR(None)

    return _vector(), emit


@intrinsic
def _load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """The vector that begins at matrix[row, column]."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_vector_address(context, builder, matrix, *arguments), align=4)

    return _vector(matrix, types.intp, types.intp), emit


@intrinsic
def _store(_: Any, vector: Any, accumulate: Any, matrix: Any, row: Any, column: Any) -> Any:
    """Write a vector from matrix[row, column] on, or add it to what is there."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        value, should_add, *element = arguments
        address = _vector_address(context, builder, matrix, *element)
        total = builder.fadd(value, builder.load(address, align=4))
        builder.store(builder.select(should_add, total, value), address, align=4)

    return types.none(_vector, types.boolean, matrix, types.intp, types.intp), emit


@intrinsic
def _add_scaled(_: Any, total: Any, vector: Any, matrix: Any, row: Any, column: Any) -> Any:
    """total + vector × matrix[row, column]"""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        addend, value, *element = arguments
        scalar = builder.load(_address(context, builder, matrix, *element))
        # LLVM broadcasts a scalar by putting it first in a vector, and then shuffling with indices that are all 0.
        first = builder.insert_element(_LLVM_VECTOR(None), scalar, ir.IntType(32)(0))
        broadcast = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), VECTOR_WIDTH)(None))
        scaled = builder.fmul(value, broadcast, flags=["contract"])
        return builder.fadd(addend, scaled, flags=["contract"])

    return _vector(_vector, _vector, matrix, types.intp, types.intp), emit


@kernel
def product(out: Any, a: Any, b: Any, accumulate: bool) -> None:
    """out = a @ b, or with `accumulate`, out += a @ b.

    All must be in fp32, and only `a` may be strided. The rows of `out` must be a multiple of ROWS, and its columns a
    multiple of VECTOR_WIDTH. None of this is checked.
    """
    for j in range(0, out.shape[1], VECTOR_WIDTH):
        for i in range(0, out.shape[0], ROWS):
            sum0 = sum1 = sum2 = sum3 = _zeros()
            for k in range(b.shape[0]):
                row = _load(b, k, j)
                sum0 = _add_scaled(sum0, row, a, i, k)
                sum1 = _add_scaled(sum1, row, a, i + 1, k)
                sum2 = _add_scaled(sum2, row, a, i + 2, k)
                sum3 = _add_scaled(sum3, row, a, i + 3, k)
            _store(sum0, accumulate, out, i, j)
            _store(sum1, accumulate, out, i + 1, j)
            _store(sum2, accumulate, out, i + 2, j)
            _store(sum3, accumulate, out, i + 3, j)


@kernel
def exp2(x: Any) -> Any:
    """2^x for x below 127, within 2e-7. Below -64 it is 0, so that no slow subnormal number can result from it."""
    shifted = x + _ROUNDER
    fraction = x - (shifted - _ROUNDER)
    power_of_fraction = _EXP2_TERMS[5]
    for degree in range(4, -1, -1):
        power_of_fraction = power_of_fraction * fraction + _EXP2_TERMS[degree]
    # Shifting the low bits into the exponent's place gives 2^round(x).
    power_of_whole = np.int32(np.float32(shifted).view(np.int32) << 23).view(np.float32)
    return np.float32(0) if x < -64 else power_of_fraction * power_of_whole
