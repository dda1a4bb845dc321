"""Each operation on each back end against its reference version: outputs, outgoing state and every gradient."""

import pytest
import torch

from longcarry.kernels import checks
from longcarry.kernels.backends import reference_kernels
from longcarry.kernels.checks import relative_error
from tests.support import (
    BACKENDS,
    DEVICE,
    ON_GPU,
    each_attention,
    each_attention_and_precision,
    each_backend,
    each_backend_and_precision,
    shape,
)

REFERENCE = reference_kernels()
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
RECURRENT = ["gated_scan", "linear_attention"]
STARTS = {"gated_scan": 2, "linear_attention": 3}  # Their index among the arguments. The state comes next.
# Three query heads a group, and widths that fill no block.
ODD = shape(hidden_size=144, num_attention_heads=6, num_key_value_heads=2, moda={"depth_kv_heads": 2}, dsrn=None)
NARROW = shape(hidden_size=20, num_attention_heads=1, dsrn={"stride": 1, "state_dim": 5})


@pytest.fixture(autouse=True)
def fresh_buffers_hold_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def cases(operation, dtype, length, model=None):
    model = model or (NARROW if operation == "gated_scan" else ODD)
    return [case for case in checks.cases(model, dtype, DEVICE, length) if case.operation == operation]


def replace(case, place, value):
    return case._replace(arguments=(*case.arguments[:place], value, *case.arguments[place + 1 :]))


def assert_matches_reference(backend, dtype, case):
    actual = checks.results(BACKENDS[backend], case)
    expected = checks.results(REFERENCE, case, torch.float64)
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    assert max(errors) < TOLERANCE[dtype], errors


@each_backend_and_precision
@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 150])
@pytest.mark.parametrize("operation", RECURRENT)
def test_recurrent_operations_match_their_references(backend, dtype, operation, length):
    for case in cases(operation, dtype, length):
        starts = case.arguments[STARTS[operation]].clone()
        starts[1, [t for t in (1, 2, 31, 63, 64, length - 1) if 0 < t < length]] = True  # twice running, at edges, last
        assert_matches_reference(backend, dtype, replace(case, STARTS[operation], starts))


@each_backend_and_precision
@pytest.mark.parametrize(("layers", "softcap"), [(3, None), (17, 2.0), (24, None), (24, 2.0)])
def test_depth_attention_matches_its_reference(backend, dtype, layers, softcap):
    model = shape(**ODD.model_dump() | {"num_hidden_layers": layers, "moda": {"softcap": softcap}})
    for case in cases("depth_attention", dtype, 5, model):
        assert_matches_reference(backend, dtype, case)


@each_attention_and_precision
@pytest.mark.parametrize(("length", "window", "softcap"), [(1, 8, None), (150, 40, 2.0), (150, 384, None)])
def test_window_attention_matches_its_reference(backend, dtype, length, window, softcap):
    model = shape(
        hidden_size=96, num_attention_heads=6, num_key_value_heads=2, window=window, moda={"softcap": softcap}
    )
    (case,) = cases("window_attention", dtype, length, model)
    assert_matches_reference(backend, dtype, case)


@each_attention
def test_window_attention_on_documents_around_the_sizes_of_a_tile_and_a_window(backend):
    (case,) = cases("window_attention", torch.float32, 400, shape(window=150, moda=None))
    rows = [[30, 63, 64, 1, 150, 492], [300, 151, 2, 347]]
    position = torch.stack([torch.cat(list(map(torch.arange, lengths))) for lengths in rows])
    position[1, :300] += 40  # a document that began before the chunk
    q, k, v = (x[:2] for x in case.arguments[:3])
    first = (150 + torch.arange(800) - position.clamp(max=149)).to(DEVICE)

    def results(kernels, dtype):
        inputs = [x.detach().to(dtype).requires_grad_() for x in (q, k, v)]
        out, _ = kernels.window_attention.attend(*inputs, kernels.window_attention.mask(first, 150), None)
        return out, *torch.autograd.grad(out, inputs, q.to(dtype))  # the log-sum-exp has no gradient without sinks

    errors = map(relative_error, results(BACKENDS[backend], torch.float32), results(REFERENCE, torch.float64))
    assert max(errors) < TOLERANCE[torch.float32]


@each_attention
def test_window_attention_on_scores_far_apart_and_on_a_query_that_is_not_finite(backend):
    (case,) = cases("window_attention", torch.float32, 100, shape(window=150, moda=None))
    q = case.arguments[0]
    far_apart = replace(case, 0, 100 * q)
    actual = checks.call(BACKENDS[backend], far_apart)
    expected = checks.call(REFERENCE, far_apart)
    assert max(map(relative_error, actual, expected)) < 1e-4
    q[0, 7] = torch.nan  # It must reach the loss, so that the step is skipped.
    has_nan = checks.call(BACKENDS[backend], case)[0].isnan().flatten(2).any(2)
    assert has_nan.nonzero().tolist() == [[0, 7]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("operation", ["loss", "token_scores", "mlp", "rms_norm", "swiglu"])
def test_the_portable_loss_and_tokenwise_operations_match_their_references(operation, dtype):
    (case,) = cases(operation, dtype, 1)
    assert_matches_reference("portable", dtype, case)


@pytest.mark.skipif(ON_GPU, reason="the Numba kernels are for a CPU")
@pytest.mark.parametrize("operation", ["rms_norm", "swiglu"])
def test_the_tokenwise_numba_kernels_match_their_references(operation):
    (case,) = cases(operation, torch.float32, 1)
    case = replace(case, 0, case.arguments[0].mT.contiguous().mT * torch.logspace(-4, 2, 512)[:, None])
    (out,) = checks.call(BACKENDS["numba"], replace(case, 0, case.arguments[0].clone().requires_grad_()))
    assert type(out.grad_fn).__name__.startswith("_")  # large enough not to be left to torch
    assert_matches_reference("numba", torch.float32, case)


@pytest.mark.skipif(ON_GPU, reason="the Numba kernels are for a CPU")
@pytest.mark.parametrize("threads", [1, 7])
def test_the_numba_kernel_repeats_to_the_bit_however_it_splits_a_row(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    (case,) = cases("window_attention", torch.float32, 170, shape(window=100))
    assert_matches_reference("numba", torch.float32, case)
    assert all(map(torch.equal, *(checks.results(BACKENDS["numba"], case) for _ in range(2))))


@each_backend
@pytest.mark.parametrize("operation", RECURRENT)
def test_a_start_clears_a_state_that_is_not_finite(backend, operation):
    case = cases(operation, torch.float32, 70)[-1]
    starts = torch.zeros_like(case.arguments[STARTS[operation]])
    starts[0, 0] = True
    starts[1, 5] = True
    clean = replace(case, STARTS[operation], starts)
    place = STARTS[operation] + 1
    poisoned = replace(clean, place, torch.full_like(case.arguments[place], torch.nan))
    out, state = checks.call(BACKENDS[backend], poisoned)
    expected_out, expected_state = checks.call(BACKENDS[backend], clean)
    assert out[1, :5].isnan().all()
    assert torch.equal(out[0], expected_out[0]) and torch.equal(out[1, 5:], expected_out[1, 5:])
    assert torch.equal(state, expected_state)


@each_backend
@pytest.mark.parametrize("operation", [*RECURRENT, "depth_attention"])
def test_strided_inputs_give_the_same_results(backend, operation):
    case = cases(operation, torch.float32, 5)[-1]
    strided = tuple(torch.stack([x, x], -1)[..., 0] if torch.is_tensor(x) else x for x in case.arguments)
    results = (checks.results(BACKENDS[backend], c) for c in (case._replace(arguments=strided), case))
    assert max(map(relative_error, *results)) < 1e-6


def test_custom_operations_are_declared_truly():
    from longcarry.kernels.linear_attention.fused import forward

    triton = BACKENDS["triton"]._replace(
        linear_attention=forward, window_attention=torch.ops.longcarry.window_attention.default
    )
    for operation in [*RECURRENT, "depth_attention", "window_attention"]:
        case = cases(operation, torch.float32, 3, NARROW)[-1]
        arguments = [x.requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in case.arguments]
        utilities = ("test_schema", "test_autograd_registration", "test_faketensor")
        outcome = torch.library.opcheck(getattr(triton, case.operation), tuple(arguments), test_utils=utilities)
        assert set(outcome.values()) == {"SUCCESS"}
