"""Compare kernels with the portable back end, on the device and at the sizes of a run.

GPU compilers have silently miscompiled kernels like these, and no check on another machine can see that.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import PORTABLE, Kernels
from longcarry.kernels.common.fp8 import MULTIPLE
from longcarry.kernels.loss import TILE

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
FP8_TOLERANCE = 8e-2  # against the portable version in fp8, which rounds some values the other way
SHORT_ROW = 200
LONG_ROW = 2200  # the walk over tiles of up to 64 tokens loads 16 tiles ahead, and this goes twice round those slots
TIMED_DOCUMENT = 1024  # the mean length, in tokens


class Case(NamedTuple):
    """One call of the operation that `Kernels` holds under this name."""

    operation: str
    arguments: tuple[Any, ...]


class _Draws:
    """Random inputs, which the seed alone decides."""

    def __init__(self, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        self.dtype = dtype
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return self.in_fp32(*shape).to(self.dtype)

    def in_fp32(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def weight(self, rows: int, columns: int) -> Tensor:
        return (self.in_fp32(rows, columns) * columns**-0.5).to(self.dtype)

    def starts(self, length: int) -> Tensor:
        """One unbroken row, and one row of short documents."""
        chance = torch.tensor([[0], [0.04]])
        return (torch.rand(2, length, generator=self.generator) < chance).to(self.device)


def cases(
    model: ModelConfig, dtype: torch.dtype, device: torch.device, length: int, seed: int = 0, fp8: bool = False
) -> Iterator[Case]:
    """A call for each kernel binary that this model uses."""
    draws = _Draws(dtype, device, seed)
    starts = draws.starts(length)
    if model.dsrn:
        yield _scan(draws, starts, model.hidden_size, with_surprise=False)
        yield _scan(draws, starts, model.dsrn.state_dim, with_surprise=True)
    if model.has_linear_path:
        yield from _linear_attention(draws, starts, model)
    if model.moda and model.has_depth_path:
        yield from _depth_attention(draws, length, model, model.moda.depth_kv_heads)
    yield _window_attention(draws, draws.starts(2 * length), model)
    targets = torch.randint(-100, 1000, (2, TILE["cuda"] + length), generator=draws.generator).to(device)
    head = (draws.normal(*targets.shape, 64), draws.weight(1008, 64), targets)
    yield Case("fp8_loss" if fp8 else "loss", (*head, False))
    # The proof shows the loss's kernel at the model's own vocabulary, but not this one.
    targets = torch.randint(-model.vocab_size // 10, model.vocab_size, (2, 50), generator=draws.generator).to(device)
    yield Case("token_scores", (draws.normal(2, 50, 16), draws.weight(model.vocab_size, 16), targets))
    yield _mlp("fp8_mlp" if fp8 else "mlp", draws, 2, length + -length % MULTIPLE, model)
    yield Case("rms_norm", (draws.normal(2, 512, 100), draws.normal(100), model.rms_norm_eps))
    yield Case("swiglu", (3 * draws.normal(2, 512, 100), draws.normal(2, 512, 100)))


def full_size_case(
    operation: str, model: ModelConfig, dtype: torch.dtype, device: torch.device, rows: int, length: int
) -> Case:
    """A call of window attention or of an MLP on a whole micro-batch, which is fit to be timed."""
    draws = _Draws(dtype, device, 0)
    if operation != "window_attention":
        return _mlp(operation, draws, rows, length, model)
    starts = torch.rand(rows, length, generator=draws.generator) < 1 / TIMED_DOCUMENT
    return _window_attention(draws, starts.to(device), model)


def _scan(draws: _Draws, starts: Tensor, channels: int, with_surprise: bool) -> Case:
    inputs = draws.normal(*starts.shape, 2 * channels)
    surprise = draws.in_fp32(*starts.shape).abs() if with_surprise else None
    weight = draws.in_fp32(channels).abs() if with_surprise else None
    bias = 2 * draws.in_fp32(channels) - 3
    state = draws.in_fp32(2, channels)
    return Case("gated_scan", (inputs, bias, starts, state, surprise, weight))


def _linear_attention(draws: _Draws, starts: Tensor, model: ModelConfig) -> Iterator[Case]:
    groups = model.num_key_value_heads
    head_dim = model.head_dim
    sums = 8 * draws.in_fp32(2, groups, head_dim + 1, head_dim)
    sums[:, :, -1].abs_()  # the normaliser is a sum of positive terms
    q = draws.normal(*starts.shape, model.num_attention_heads, head_dim)
    k = draws.normal(*starts.shape, groups, head_dim)
    v = draws.normal(*starts.shape, groups, head_dim)
    yield Case("linear_attention", (q, k, v, starts, sums))
    if draws.dtype == torch.float32:
        return
    # Deep in a document whose values share a mean, the queries' gradient is a small difference of large sums.
    mean = 2 * draws.in_fp32(groups, head_dim)
    each_token_adds = torch.cat([mean, sums.new_ones(groups, 1)], 1)
    deep_sums = sums + 500 * each_token_adds[..., None]
    yield Case("linear_attention", (q, k, v + mean.to(draws.dtype), torch.zeros_like(starts), deep_sums))


def _depth_attention(draws: _Draws, length: int, model: ModelConfig, kv_heads: int) -> Iterator[Case]:
    """The kernel is built once for each power of two, from 16 on, that a layer's depth rounds up to."""
    deepest = model.num_hidden_layers - 1
    depths = {min(2**power, deepest) for power in range(4, 5 + deepest.bit_length())}
    for depth in sorted(depths):
        kv = draws.normal(depth, 2, length, 2, kv_heads, model.head_dim)
        q = 2 * draws.normal(2, length, model.num_attention_heads, model.head_dim)
        yield Case("depth_attention", (q, kv, model.softcap))


def _window_attention(draws: _Draws, starts: Tensor, model: ModelConfig) -> Case:
    rows, length = starts.shape
    t = torch.arange(length, device=draws.device)
    first = torch.where(starts, t + model.window, t + 1).cummax(1).values
    q = 2 * draws.normal(rows, length, model.num_attention_heads, model.head_dim)
    k = draws.normal(rows, model.window + length, model.num_key_value_heads, model.head_dim)
    v = draws.normal(rows, model.window + length, model.num_key_value_heads, model.head_dim)
    return Case("window_attention", (q, k, v, first, model.softcap))


def _mlp(operation: str, draws: _Draws, rows: int, length: int, model: ModelConfig) -> Case:
    width = model.hidden_size
    inner = model.intermediate_size
    weights = (draws.weight(inner, width), draws.weight(inner, width), draws.weight(width, inner))
    return Case(operation, (draws.normal(rows, length, width), *weights))


def call(kernels: Kernels, case: Case) -> tuple[Tensor, ...]:
    if case.operation == "window_attention":
        q, k, v, first, softcap = case.arguments
        mask = kernels.window_attention.mask(first, k.shape[1] - q.shape[1])
        return kernels.window_attention.attend(q, k, v, mask, softcap)
    outputs = getattr(kernels, case.operation)(*case.arguments)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def with_leaves(case: Case, dtype: torch.dtype | None = None) -> tuple[Case, list[Tensor]]:
    """The case with inputs that take gradients, and those inputs. `dtype` converts them first."""

    def leaf(x: Any) -> Any:
        if not (torch.is_tensor(x) and x.is_floating_point()):
            return x
        return x.detach().to(dtype or x.dtype).requires_grad_()

    arguments = tuple(map(leaf, case.arguments))
    return case._replace(arguments=arguments), [x for x in arguments if torch.is_tensor(x) and x.requires_grad]


def results(kernels: Kernels, case: Case, dtype: torch.dtype | None = None) -> list[Tensor]:
    """Every output, then every input's gradient under fixed cotangents. `dtype` converts the inputs first."""
    case, leaves = with_leaves(case, dtype)
    outputs = call(kernels, case)
    if case.operation == "token_scores":  # which have no gradient
        return list(outputs)
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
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
    kernels: Kernels, model: ModelConfig, dtype: torch.dtype, device: torch.device, chunk: int, fp8: bool = False
) -> dict[str, str | None]:
    """For each operation that is not the portable one, what is wrong with it.

    None if every output and gradient agrees with the portable back end in fp32.
    """
    found: dict[str, str | None] = {}
    for case in cases(model, dtype, device, length=min(max(chunk, SHORT_ROW), LONG_ROW), fp8=fp8):
        if getattr(kernels, case.operation) is not getattr(PORTABLE, case.operation):
            found[case.operation] = found.get(case.operation) or fault(kernels, case)
    return found


def excess(error: float, case: Case) -> str | None:
    """What to say of an error that is too large for this case, or None."""
    tolerance = FP8_TOLERANCE if case.operation.startswith("fp8") else TOLERANCE[case.arguments[0].dtype]
    return f"is off by {error:.1e}, where {tolerance:.0e} is allowed" if error > tolerance else None


def fault(kernels: Kernels, case: Case) -> str | None:
    """What is wrong with the results of one call, or None."""
    try:
        actual = results(kernels, case)
    except Exception as error:  # whatever a compiler raises, the portable back end can still run
        return f"failed with {type(error).__name__}: {error}"
    worst = max(map(deviation, actual, results(PORTABLE, case, torch.float32)))
    return excess(worst, case)
