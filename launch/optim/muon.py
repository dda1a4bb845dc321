"""Muon's orthogonalisation, on stacks of matrices of one shape.

An iteration of Newton-Schulz is X <- P X, where P is a polynomial of the Gram matrix X X^T. The next Gram matrix is
then P (X X^T) P, so several iterations can run on small square matrices, and touch a wide X only at their end. The
idea, the restart and the choice of fp16 are from "Gram Newton-Schulz" by Zhang, Amsel, Chen and Dao (2026).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
# Rounding gives a Gram matrix negative eigenvalues, which grow twelvefold in each iteration. So the five iterations are
# split into runs, each of which starts from a fresh Gram matrix. Runs of one are the usual form of the iteration.
GRAM_RUNS = (2, 3)
USUAL_RUNS = (1, 1, 1, 1, 1)
GRAM_FROM_RATIO = 1.5  # the aspect ratio at which the two forms cost the same


def iteration_dtype(precision: torch.dtype, device: torch.device) -> torch.dtype:
    """bf16 has too few digits for the Gram form. fp16 has enough and is as fast, except on most CPUs."""
    return torch.float32 if precision == torch.float32 or device.type == "cpu" else torch.float16


def flops_for(shape: Sequence[int]) -> float:
    shorter, longer = sorted(shape)
    ratio = longer / shorter
    square_products = 4 * ratio + 14 if ratio > GRAM_FROM_RATIO else 10 * ratio + 5
    return square_products * 2 * shorter**3


def orthogonalised(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each of `matrices` [count, rows, columns] near 1, computing in `dtype`.

    torch's own iteration is always in bf16, which would make an fp32 run depend on its layout.
    """
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x = matrices.new_empty(matrices.shape, dtype=dtype)
    torch.div(matrices, norms.clamp(min=1e-7), out=x)  # only now do the values fit the range of fp16
    shorter, longer = sorted(x.shape[1:])
    runs = GRAM_RUNS if longer > GRAM_FROM_RATIO * shorter else USUAL_RUNS
    for iterations in runs:
        x = _iterated(x, iterations)
    return x


def _iterated(x: Tensor, iterations: int) -> Tensor:
    """One run of iterations, on the Gram matrix of the shorter side."""
    _, rows, columns = x.shape
    if rows > columns:
        return x @ _factor(x.mT @ x, iterations).mT
    return _factor(x @ x.mT, iterations) @ x


def _factor(gram: Tensor, iterations: int) -> Tensor:
    """The matrix by which so many iterations multiply an X whose X X^T is `gram`."""
    polynomial = _polynomial(gram)
    factor = polynomial
    for _ in range(iterations - 1):
        gram = polynomial @ gram @ polynomial.mT
        polynomial = _polynomial(gram)
        factor = polynomial @ factor
    return factor


def _polynomial(gram: Tensor) -> Tensor:
    a, b, c = NEWTON_SCHULZ
    polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    polynomial.diagonal(dim1=1, dim2=2).add_(a)
    return polynomial
