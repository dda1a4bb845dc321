"""Compare kernels with the portable back end, on the device and at the sizes of a run.

GPU compilers have silently miscompiled kernels like these, and no check on another machine can see that.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import PORTABLE, Kernels
from longcarry.kernels.loss import TILE

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
SHORT_ROW = 200
LONG_ROW = 2200  # the walk over tiles of up to 64 tokens loads 16 tiles ahead, and this goes twice round those slots


class Case(NamedTuple):
    """One call of the operation that `Kernels` holds under this name."""

    operation: str
    arguments: tuple[Any, ...]


def cases(model: ModelConfig, dtype: torch.dtype, device: torch.device, length: int, seed: int = 0) -> Iterator[Case]:
    """A call for each kernel binary that this model uses, on one unbroken row and one row of short documents."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def in_fp32(*shape: int) -> Tensor:
        return normal(*shape, dtype=torch.float32)

    def some_starts(count: int) -> Tensor:
        return (torch.rand(2, count, generator=generator) < torch.tensor([[0], [0.04]])).to(device)

    heads = model.num_attention_heads
    groups = model.num_key_value_heads
    width = model.head_dim
    starts = some_starts(length)
    if model.dsrn:
        for channels, slow in ((model.hidden_size, False), (model.dsrn.state_dim, True)):
            inputs = normal(2, length, 2 * channels)
            surprise = (in_fp32(2, length).abs(), in_fp32(channels).abs()) if slow else (None, None)
            yield Case("gated_scan", (inputs, 2 * in_fp32(channels) - 3, starts, in_fp32(2, channels), *surprise))
    if model.has_linear_path:
        sums = 8 * in_fp32(2, groups, width + 1, width)
        sums[:, :, -1].abs_()
        q, k, v = (normal(2, length, count, width) for count in (heads, groups, groups))
        yield Case("linear_attention", (q, k, v, starts, sums))
        if dtype != torch.float32:
            # Deep in a document whose values share a mean, the queries' gradient is a small difference of large sums.
            shared = torch.cat([2 * in_fp32(groups, width), sums.new_ones(groups, 1)], 1)
            deep = sums + 500 * shared[..., None]
            yield Case("linear_attention", (q, k, v + shared[:, :-1].to(dtype), torch.zeros_like(starts), deep))
    if model.moda and model.has_depth_path:
        deepest = model.num_hidden_layers - 1
        for depth in sorted({min(2**power, deepest) for power in range(4, 5 + deepest.bit_length())}):
            depths = normal(depth, 2, length, 2, model.moda.depth_kv_heads, width)
            yield Case("depth_attention", (2 * normal(2, length, heads, width), depths, model.softcap))
    t = torch.arange(2 * length, device=device)
    first = torch.where(some_starts(len(t)), t + model.window, t + 1).cummax(1).values
    kv = (normal(2, model.window + len(t), groups, width) for _ in range(2))
    yield Case("window_attention", (2 * normal(2, len(t), heads, width), *kv, first, model.softcap))
    targets = torch.randint(-100, 1000, (2, TILE["cuda"] + length), generator=generator).to(device)
    yield Case("loss", (normal(*targets.shape, 64), normal(1000, 64) / 8, targets, False))
    yield Case("rms_norm", (normal(2, 512, 100), normal(100), model.rms_norm_eps))
    yield Case("swiglu", (3 * normal(2, 512, 100), normal(2, 512, 100)))


def call(kernels: Kernels, case: Case) -> tuple[Tensor, ...]:
    if case.operation == "window_attention":
        q, k, v, first, softcap = case.arguments
        mask = kernels.window_attention.mask(first, k.shape[1] - q.shape[1])
        return kernels.window_attention.attend(q, k, v, mask, softcap)
    outputs = getattr(kernels, case.operation)(*case.arguments)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def results(kernels: Kernels, case: Case, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Every output, then every input's gradient under fixed cotangents. `dtype` converts the inputs first."""

    def leaf(x: Any) -> Any:
        return x.detach().to(dtype or x.dtype).requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x

    arguments = tuple(map(leaf, case.arguments))
    outputs = call(kernels, case._replace(arguments=arguments))
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, leaves, cotangents)]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual - expected‖ / ‖expected‖; infinite if either holds a value that is not finite."""
    error = (actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)
    return error.item() if error.isfinite() else float("inf")


def deviation(actual: Tensor, expected: Tensor, typical: float = 1.0) -> float:
    """`relative_error`, or the error beside a `typical` value where all should be 0.

    That is so for the gradient of a softmax over one term, where rounding may leave a trace that is no fault.
    """
    if root_mean_square(expected) > 1e-5 * typical:
        return relative_error(actual, expected)
    return relative_error(actual.double() + typical, expected.double() + typical)


def root_mean_square(x: Tensor) -> float:
    return torch.linalg.vector_norm(x).item() / x.numel() ** 0.5


def verdicts(
    kernels: Kernels, model: ModelConfig, dtype: torch.dtype, device: torch.device, chunk: int
) -> dict[str, str | None]:
    """For each operation that is not the portable one, what is wrong with it.

    None if every output and gradient agrees with the portable back end in fp32.
    """
    found: dict[str, str | None] = {}
    for case in cases(model, dtype, device, length=min(max(chunk, SHORT_ROW), LONG_ROW)):
        if getattr(kernels, case.operation) is not getattr(PORTABLE, case.operation):
            found[case.operation] = found.get(case.operation) or _fault(kernels, case, TOLERANCE[dtype])
    return found


def _fault(kernels: Kernels, case: Case, tolerance: float) -> str | None:
    try:
        actual = results(kernels, case)
    except Exception as error:  # whatever a compiler raises, the portable back end can still run
        return f"failed with {type(error).__name__}: {error}"
    worst = max(map(deviation, actual, results(PORTABLE, case, torch.float32)))
    return f"is off by {worst:.1e}, where {tolerance:.0e} is allowed" if worst > tolerance else None
