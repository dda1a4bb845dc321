"""Price each kernel that some work launches: at the longest of its products, its traffic and a launch.

Torch's operations are seen by a dispatch mode, and Triton's kernels at their two launchers.
"""

import ctypes
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.calculated.bill import ATTENTION, COMPILED, EAGER, PRODUCTS, WRITTEN, Bill, Line
from benchmarks.calculated.formulas import BACKWARD, FORMULAS, FORWARD, REWRITTEN, Attention
from longcarry.launch.plan import rates

# The place of the left factor among a product's arguments. The right one follows it.
LEFT_FACTOR = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_scaled_mm_v2": 0, "addmm": 1, "baddbmm": 1}
OTHER_PRODUCTS = re.compile(r"(^|_)b?mm($|_)|addb?mm|^(add)?mv$|convolution")
FREE = ("empty", "new_empty", "_unsafe_view", "_reinterpret", "record_stream", "set_", "resize_", "is_", "_pin", "sym_")
IGNORES_FIRST = ("copy_", "zero_", "fill_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
GATHERS = ("embedding", "gather", "index", "index_select")
CUDA = torch.DispatchKey.CUDA
COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd


class Unpriced(Exception):
    """A kernel has matrix products that would otherwise be free."""


def size(values: Any) -> int:
    """The bytes of the device's tensors among `values`. One that is given twice, or is broadcast, counts once."""
    sizes = {}
    for x in tree_leaves(values):
        if isinstance(x, Tensor) and x.is_cuda:
            elements = math.prod(length for length, stride in zip(x.shape, x.stride(), strict=True) if stride)
            sizes[x.data_ptr(), elements] = elements * x.element_size()
    return sum(sizes.values())


def _launches_so_far() -> int:
    return ctypes.c_long.in_dll(_process(), "null_gpu_launches").value


@cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _has_products(kernel: CachingAutotuner) -> bool:
    """Inductor's templates are all for products. A written kernel's file there holds all that it calls, too."""
    if kernel.heuristic_type == HeuristicType.TEMPLATE:
        return True
    source = Path(kernel.filename).read_text() if kernel.custom_kernel else kernel.fn.src
    return "tl.dot" in source


def _traffic(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    """The bytes that one of torch's operations reads and writes."""
    name = op.overloadpacket.__name__
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    read = [given.get(parameter.name) for parameter in parameters if not parameter.is_out]
    written = [given.get(parameter.name) for parameter in parameters if parameter.is_write]
    if name.removeprefix("_foreach_") in IGNORES_FIRST:
        read = read[1:]
    if name in GATHERS:
        read = [result, *read[1:]]
    if name.startswith("_fused_adam"):
        del written[1]  # The gradients, which it changes only under a loss scale.
    return size(read) + size([written, result])


class Meter(TorchDispatchMode):
    def __init__(self, keys: float) -> None:
        """`keys` is the mean number that a query attends to. No kernel shows it, since the device holds no values."""
        super().__init__()
        self.keys = keys
        self.lines: dict[tuple[str, str], Line] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Under any other mode, compiled code would run uncompiled."""
        return True

    def _charge(
        self, kind: str, name: str, traffic: int, flops: float = 0.0, rate: float = math.inf, launches: int = 1
    ) -> None:
        line = self.lines.setdefault((kind, name), Line(kind, name))
        line.calls += 1
        line.launches += launches
        line.traffic += traffic
        line.flops += flops
        line.seconds += rates.kernel_seconds(traffic, flops, rate, launches)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A mode is off while it handles an operation. It is put back for those that are made of other operations.
        if op.has_kernel_for_dispatch_key(COMPOSITE) and not op.has_kernel_for_dispatch_key(CUDA):
            with self:
                return op._op_dk(COMPOSITE, *args, **kwargs)
        if op.namespace not in ("aten", "c10d") and size([args, kwargs]):
            with self:
                return op.redispatch(torch.DispatchKeySet(CUDA), *args, **kwargs)

        before = _launches_so_far()
        result = op(*args, **kwargs)
        launches = max(1, _launches_so_far() - before)  # cuBLAS's kernels and copies are not counted there.
        is_free = op.is_view or op.overloadpacket.__name__.startswith(FREE)
        if op.namespace == "aten" and not is_free and (traffic := _traffic(op, args, kwargs, result)):
            self._charge_operation(op.overloadpacket.__name__, args, traffic, launches)
        return result

    def _charge_operation(self, name: str, args: tuple[Any, ...], traffic: int, launches: int) -> None:
        place = LEFT_FACTOR.get(name.removesuffix("_"))
        if place is not None:
            left, right = args[place : place + 2]
            shape = "×".join(map(str, (*left.shape, right.shape[-1])))
            label = f"{name} {shape} {str(left.dtype).removeprefix('torch.')}"
            flops = 2 * left.numel() * right.shape[-1]
            self._charge(PRODUCTS, label, traffic, flops, rates.LIBRARY_PRODUCTS[left.element_size()])
        elif "attention" in name:
            per_key = BACKWARD * args[1].numel() if "backward" in name else FORWARD * args[0].numel()
            self._charge(ATTENTION, name, traffic, per_key * self.keys, rates.SOFTMAX_ATTENTION, launches)
        elif OTHER_PRODUCTS.search(name):
            raise Unpriced(f"torch's {name} is a matrix product that benchmarks/calculated/meter.py cannot price")
        else:
            self._charge(EAGER, name, traffic, launches=launches)

    def charge_kernel(self, kind: str, name: str, arguments: dict[str, Any], has_products: bool) -> None:
        """A Triton kernel, whether written or generated."""
        arguments = {key: x.base if isinstance(x, TensorDescriptor) else x for key, x in arguments.items()}
        launch = SimpleNamespace(**arguments)
        rewritten = [x for key, x in arguments.items() if key.startswith("in_out_ptr")]  # as Inductor names them
        if name in REWRITTEN:
            rewritten = REWRITTEN[name](launch)
        traffic = size(arguments) + size(rewritten)
        if not has_products:
            self._charge(kind, name, traffic)
            return
        if name not in FORMULAS:
            raise Unpriced(
                f"the Triton kernel {name} has matrix products, so it needs a row in "
                f"benchmarks/calculated/formulas.py. Its arguments are {', '.join(arguments)}"
            )
        work = FORMULAS[name](launch)
        if isinstance(work, Attention):
            self._charge(ATTENTION, name, traffic, work.flops_per_key * self.keys, rates.SOFTMAX_ATTENTION)
        else:
            self._charge(kind, name, traffic, work.flops, rates.TRITON_PRODUCTS[work.dtype.itemsize])


@contextmanager
def _watching_triton(meter: Meter) -> Iterator[None]:
    run_written = JITFunction.run
    run_compiled = CachingAutotuner.run

    def written(kernel: JITFunction, *args: Any, **options: Any) -> Any:
        binary = run_written(kernel, *args, **options)
        defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
        arguments = defaults | dict(zip(kernel.arg_names, args, strict=False)) | options
        meter.charge_kernel(WRITTEN, kernel.__name__, arguments, "tt.dot" in binary.asm["ttir"])
        return binary

    def compiled(kernel: CachingAutotuner, *args: Any, **options: Any) -> Any:
        """Inductor also launches the written kernels that it has traced."""
        arguments = dict(zip(kernel.triton_meta["signature"], args, strict=False)) | kernel.triton_meta["constants"]
        name = kernel.fn.__name__
        if "arg_KV_NUM_BLKS" in arguments:
            name = "flex_attention_backward" if "arg_DO" in arguments else "flex_attention"
        kind = WRITTEN if kernel.custom_kernel else COMPILED
        meter.charge_kernel(kind, name, arguments, _has_products(kernel))
        return run_compiled(kernel, *args, **options)

    with patch.object(JITFunction, "run", written), patch.object(CachingAutotuner, "run", compiled):
        yield


def host_seconds(work: Callable[[], object], most_tries: int = 3) -> float:
    """The processor's time, in the fastest try. The null GPU never makes the host wait."""
    tries: list[float] = []
    while len(tries) < most_tries and sum(tries) < 1:
        began = time.process_time()
        work()
        tries.append(time.process_time() - began)
    return min(tries)


def bill_for(work: Callable[[], object], keys: float = 0.0) -> Bill:
    """`work` must have run before, or its compilation and tuning would be priced too."""
    meter = Meter(keys)
    with _watching_triton(meter), meter:
        work()
    return Bill(sorted(meter.lines.values(), key=lambda line: -line.seconds))
