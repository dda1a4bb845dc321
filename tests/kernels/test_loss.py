import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from longcarry.kernels import checks
from longcarry.kernels.backends import reference_kernels
from longcarry.kernels.checks import relative_error
from longcarry.kernels.loss import TILE, reference
from longcarry.kernels.loss.portable import linear_cross_entropy
from tests.support import BACKENDS, DEVICE, TRITON_HALF

TOKENS = 2 * TILE[DEVICE.type] + 7
VOCABULARY = 300


def inputs(dtype):
    torch.manual_seed(0)
    x = torch.randn(1, TOKENS, 16)
    weight = torch.randn(VOCABULARY, 16)
    targets = torch.randint(VOCABULARY, (1, TOKENS)).masked_fill(torch.rand(1, TOKENS) < 0.2, -100)
    return x.to(DEVICE, dtype).requires_grad_(), (weight / 2).to(DEVICE, dtype).requires_grad_(), targets.to(DEVICE)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=str)
def test_loss_and_gradients_match_torch(dtype, tolerance, compiled):
    x, weight, targets = inputs(dtype)
    actual = BACKENDS["triton"].loss(x, weight, targets, compiled)
    expected = F.cross_entropy(x[0].double() @ weight.double().T, targets[0], reduction="sum")
    results = ([loss, *torch.autograd.grad(loss / 37, (x, weight))] for loss in (actual, expected))
    assert max(map(relative_error, *results)) < tolerance


def test_masked_targets_give_no_loss_and_no_gradient():
    x, weight, targets = inputs(torch.float32)
    loss = linear_cross_entropy(x, weight, torch.full_like(targets, -100), False)
    assert loss == 0
    assert not any(grad.any() for grad in torch.autograd.grad(loss, (x, weight)))


def test_no_tensor_holds_more_than_a_tile_of_logits():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with Sizes():
        linear_cross_entropy(*inputs(torch.float32), False).backward()
    assert max(sizes) == TILE[DEVICE.type] * VOCABULARY


@pytest.mark.parametrize("backend", ["portable", "triton"])
def test_token_scores_match_their_reference(backend):
    x, weight, targets = inputs(torch.float32)
    likeliest = (x @ weight.T).argmax(-1)
    targets[:, ::3] = likeliest[:, ::3]
    actual = BACKENDS[backend].token_scores(x, weight, targets)
    expected = reference.token_scores(x, weight, targets)
    assert relative_error(actual[0], expected[0]) < 1e-5
    assert torch.equal(actual[1], expected[1]) and actual[1, :, ::3].all()


@pytest.mark.parametrize("backend", ["portable", "triton"])
def test_the_loss_in_fp8_is_near_the_exact_one(backend):
    x, weight, targets = inputs(TRITON_HALF)
    case = checks.Case("fp8_loss", (x * torch.rand_like(x[..., :1]), weight[:288], targets.clamp(max=287), False))
    exact = checks.results(reference_kernels(), case, torch.float64)
    loss, d_x, d_weight = map(relative_error, checks.results(BACKENDS[backend], case), exact)
    assert loss < 5e-3 and 1e-2 < d_x < 0.1 and d_weight < 0.05
    assert checks.fault(BACKENDS[backend], case) is None


def test_a_head_whose_size_does_not_suit_fp8_stays_as_it_is():
    arguments = (*inputs(torch.bfloat16), False)
    assert BACKENDS["portable"].fp8_loss(*arguments) == BACKENDS["portable"].loss(*arguments)
