"""A program for the null GPU, which tests/cuda/test_prices.py runs: the meter lets no matrix product pass for free."""

from collections.abc import Callable
from math import isclose

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.calculated.formulas import FORMULAS, Products
from benchmarks.calculated.meter import Unpriced, bill_for
from longcarry.launch.plan import rates

SIDE = 8192
FLOPS = 2 * SIDE**3  # What the formulas below claim. The kernels only multiply one block, to compile quickly.


@triton.jit
def _square(x: tl.tensor) -> tl.tensor:
    return tl.dot(x, x).to(x.dtype)


@triton.jit
def by_descriptor(x: tl.tensor_descriptor, out: tl.tensor_descriptor, N: tl.constexpr) -> None:
    out.store([0, 0], _square(x.load([0, 0])))


@triton.jit
def by_pointer(x, out, N: tl.constexpr):  # Inductor copies this source, and knows no other annotations.
    offsets = tl.arange(0, 64)[:, None] * N + tl.arange(0, 64)[None, :]
    tl.store(out + offsets, _square(tl.load(x + offsets)))


def launched(x: Tensor) -> None:
    descriptors = [TensorDescriptor.from_tensor(tensor, [64, 64]) for tensor in (x, torch.empty_like(x))]
    by_descriptor[(1,)](*descriptors, N=SIDE)


@torch.compile(fullgraph=True)
def traced(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    by_pointer[(1,)](x, out, SIDE)
    return out


@torch.library.custom_op("check::opaque", mutates_args=())
def opaque(x: Tensor) -> Tensor:
    return x @ x


def _require_price(work: Callable[[], object], rate: float) -> None:
    (line,) = bill_for(work).lines
    assert line.flops == FLOPS, line
    assert line.traffic == 2 * 2 * SIDE**2, line
    assert isclose(line.seconds, FLOPS / rate), line


def main() -> None:
    x = torch.empty(SIDE, SIDE, dtype=torch.bfloat16, device="cuda")
    for name, work in {"by_descriptor": lambda: launched(x), "by_pointer": lambda: traced(x)}.items():
        work()
        with pytest.raises(Unpriced, match=name):
            bill_for(work)
        FORMULAS[name] = lambda a: Products(2 * a.x.numel() * a.N, a.x.dtype)
        _require_price(work, rates.TRITON_PRODUCTS[2])
    _require_price(lambda: opaque(x), rates.LIBRARY_PRODUCTS[2])


if __name__ == "__main__":
    main()
