import pytest
import torch

from longcarry.kernels.common.select import MIN_ELEMENTS, zero_where


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_zero_where_is_masked_fill_in_values_and_gradients_even_over_a_nan(dtype):
    torch.manual_seed(0)
    mask = torch.rand(MIN_ELEMENTS // 8, 1) < 0.5
    x, cotangent = torch.randn(2, 8, MIN_ELEMENTS // 8, dtype=dtype).mT
    x = x.masked_fill(mask, torch.nan).requires_grad_()
    cotangent = cotangent.masked_fill(mask, torch.inf)
    out = zero_where(mask, x)
    assert torch.equal(out, x.masked_fill(mask, 0))
    assert torch.equal(*torch.autograd.grad(out, x, cotangent), cotangent.masked_fill(mask, 0))
