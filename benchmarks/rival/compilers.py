"""Settings for the peers' compilers, and what fla-core needs to run under Triton's interpreter."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from benchmarks.speed.job import Job


def allow_recompiling() -> None:
    """Past torch's limit, a function that is compiled for many shapes would run uncompiled, and lose unfairly."""
    torch._dynamo.config.recompile_limit = 128
    torch._dynamo.config.fail_on_recompile_limit_hit = True


def prepare(job: Job) -> None:
    allow_recompiling()
    if job.dry_run:
        torch.compiler.set_stance(force_backend="aot_eager")  # This traces the same graphs, and builds no C++.
        _interpret_fla()


def _interpret_fla() -> None:
    import triton.language as tl
    from triton.runtime import Autotuner
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def untuned(kernel: Autotuner, *arguments: Any, run: Any = Autotuner.run, **options: Any) -> Any:
        """The interpreter cannot time a kernel's configurations."""
        kernel.configs = kernel.configs[:1]
        return run(kernel, *arguments, **options)

    def typed(*arguments: Any, binary_op: Any = InterpreterBuilder.binary_op) -> TensorHandle:
        """The interpreter gives a comparison the type of its operands, which Triton 3.9 then refuses as a mask."""
        result = binary_op(*arguments)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def tensors(*bounds: Any) -> Iterator[tl.tensor]:
        """The interpreter counts loops in Python ints, on which fla-core then calls `.to`."""
        return (tl.full((), index, tl.int32) for index in range(*bounds))

    Autotuner.run = untuned
    InterpreterBuilder.binary_op = typed
    for module in ("hgrn.chunk", "common.chunk_h", "common.chunk_o", "utils.cumsum"):
        import_module(f"fla.ops.{module}").range = tensors
