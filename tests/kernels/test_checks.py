import pytest
import torch

from longcarry.configs.load import load_config
from longcarry.kernels.backends import PORTABLE
from longcarry.kernels.checks import faults
from tests.support import BACKENDS, DEVICE, ON_GPU, shape


def wrong_key_gradient(q, k, v, starts, sums):
    return PORTABLE.linear_attention(q, k + 0.1 * (k - k.detach()), v, starts, sums)


def ignores_starts(inputs, bias, starts, *rest):
    return PORTABLE.gated_scan(inputs, bias, torch.zeros_like(starts), *rest)


def wrong_when_deep(q, kv, softcap):
    return PORTABLE.depth_attention(q, kv[:16], softcap)


def gives_nan(q, kv, softcap):
    return PORTABLE.depth_attention(q, kv, softcap) * torch.nan


def does_not_compile(*arguments):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("operation", "broken", "report"),
    [
        ("linear_attention", wrong_key_gradient, "off by 1.0e-01"),
        ("gated_scan", ignores_starts, "off by"),
        ("depth_attention", wrong_when_deep, "off by"),
        ("depth_attention", gives_nan, "off by inf"),
        ("gated_scan", does_not_compile, "out of shared memory"),
    ],
)
def test_a_wrong_kernel_is_found(operation, broken, report, dtype):
    found = faults(PORTABLE._replace(**{operation: broken}), shape(num_hidden_layers=24), dtype, DEVICE)
    assert list(found) == [operation]
    assert report in found[operation]


@pytest.mark.skipif(not ON_GPU, reason="the interpreter would take minutes at these sizes")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipe", ["tiny", "small", "wyrm", "qwen2-0.5b-dsrn-moda", "qwen2-7b-dsrn"])
def test_the_triton_kernels_pass_at_each_recipes_sizes(recipe, dtype):
    assert faults(BACKENDS["triton"], load_config(recipe, ["data.train=unused"]).model, dtype, DEVICE) == {}
