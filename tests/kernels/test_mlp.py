"""The fused MLP and the MLP in fp8, against the reference: the output and every gradient."""

import pytest
import torch

from longcarry.kernels import checks
from longcarry.kernels.backends import PORTABLE, reference_kernels
from longcarry.kernels.candidates import candidates
from longcarry.kernels.checks import relative_error
from longcarry.kernels.common.compiling import compiled
from longcarry.kernels.mlp import operators
from tests.support import BACKENDS, DEVICE, TRITON_HALF, shape

TOLERANCE = {torch.float16: 3e-3, torch.bfloat16: 2e-2}[TRITON_HALF]
FP8_TOLERANCE = 0.1
TILES = ["Triton, large and small tiles", "Triton, small and large tiles"]
# No side fills its last tile, and the tokens fill more than one band of tiles.
MODEL = shape(hidden_size=80, intermediate_size=144)
TOKENS = 1104


def mlp_case(operation, tokens=TOKENS, dtype=TRITON_HALF):
    return checks.full_size_case(operation, MODEL, dtype, DEVICE, 1, tokens)


def errors(implementation, case):
    actual = checks.results(PORTABLE._replace(**{case.operation: implementation}), case)
    return list(map(relative_error, actual, checks.results(reference_kernels(), case, torch.float64)))


@pytest.mark.parametrize("tokens", [1, TOKENS - 1])
@pytest.mark.parametrize("name", TILES)
def test_the_fused_mlp_matches_its_reference(name, tokens):
    assert max(errors(candidates("mlp")[name], mlp_case("mlp", tokens))) < TOLERANCE


@pytest.mark.parametrize("name", [*TILES, "library"])
def test_the_mlp_in_fp8_is_near_its_reference(name):
    case = mlp_case("fp8_mlp")
    case.arguments[0].mul_(torch.logspace(-1, 0.5, TOKENS, device=DEVICE)[:, None])
    found = errors(candidates("fp8_mlp")[name], case)
    assert min(found) > 1e-2 and max(found) < FP8_TOLERANCE
    assert checks.fault(PORTABLE._replace(fp8_mlp=candidates("fp8_mlp")[name]), case) is None


@pytest.mark.parametrize(("backend", "operation"), [("triton", "mlp"), ("triton", "fp8_mlp"), ("portable", "fp8_mlp")])
def test_a_gate_of_exactly_zero_gets_its_gradient(backend, operation):
    case = mlp_case(operation, 32)
    case.arguments[1].zero_()
    _, _, d_W_gate, _, _ = errors(getattr(BACKENDS[backend], operation), case)
    assert d_W_gate < (TOLERANCE * 3 if operation == "mlp" else FP8_TOLERANCE)


def test_fp8_keeps_small_gradients_beside_one_that_is_a_thousand_times_larger():
    case, (x, *_) = checks.with_leaves(mlp_case("fp8_mlp", 32, torch.bfloat16))
    cotangent = 1e-9 * torch.randn_like(x)
    cotangent[:, 0] *= 1000
    (actual,) = torch.autograd.grad(PORTABLE.fp8_mlp(*case.arguments), x, cotangent)
    (expected,) = torch.autograd.grad(PORTABLE.mlp(*case.arguments), x, cotangent)
    assert relative_error(actual[:, 1:], expected[:, 1:]) < FP8_TOLERANCE


@pytest.mark.parametrize(("backend", "operation"), [("triton", "mlp"), ("portable", "fp8_mlp")])
def test_frozen_weights_still_pass_the_gradient_on(backend, operation):
    case = mlp_case(operation, 16)
    function = getattr(BACKENDS[backend], operation)
    x, *weights = case.arguments
    x.requires_grad_()
    (frozen,) = torch.autograd.grad(function(x, *weights).sum(), x)
    (learning,) = torch.autograd.grad(function(x, *(weight.requires_grad_() for weight in weights)).sum(), x)
    assert torch.equal(frozen, learning)


@pytest.mark.parametrize("operation", ["mlp", "fp8_mlp"])
def test_the_fused_mlp_is_traced_as_one_graph(operation):
    function = getattr(BACKENDS["triton"], operation)
    with torch.compiler.set_stance(force_backend="aot_eager"):
        found = errors(compiled(function), mlp_case(operation, 16))
    assert found == pytest.approx(errors(function, mlp_case(operation, 16)), rel=0.2)


def test_the_compiled_library_version_matches_its_reference_also_where_a_gate_is_zero():
    case = mlp_case("mlp", 16, torch.bfloat16)
    case.arguments[1][::2] = 0
    with torch.compiler.set_stance(force_backend="aot_eager"):
        assert max(errors(compiled(candidates("mlp")["library"]), case)) < 2e-2


def test_its_operators_are_declared_truly():
    x, W_gate, W_up, W_down = mlp_case("mlp", 16).arguments
    forward = (x[0], torch.stack([W_gate, W_up]), None, x.dtype, "small")
    backward = (x[0], W_down, *operators.gate_and_hidden(*forward), None, "small")
    for operator, arguments in ((operators.gate_and_hidden, forward), (operators.gate_and_up_gradients, backward)):
        outcome = torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
        assert set(outcome.values()) == {"SUCCESS"}
