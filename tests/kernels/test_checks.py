import pytest
import torch

from longcarry.configs.load import load_config
from longcarry.kernels.backends import PORTABLE
from longcarry.kernels.checks import verdicts
from tests.support import BACKENDS, DEVICE, ON_GPU, shape


def faults(kernels, model, dtype, chunk=200):
    return {operation: why for operation, why in verdicts(kernels, model, dtype, DEVICE, chunk).items() if why}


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
    found = faults(PORTABLE._replace(**{operation: broken}), shape(num_hidden_layers=24), dtype)
    assert list(found) == [operation]
    assert report in found[operation]


def loses_its_sums_after_16_tiles(q, k, v, starts, sums):
    starts = starts | (torch.arange(starts.shape[1], device=DEVICE) == 16 * 64)
    return PORTABLE.linear_attention(q, k, v, starts, sums)


def test_a_kernel_that_goes_wrong_once_its_pipeline_wraps_is_found():
    suspects = PORTABLE._replace(linear_attention=loses_its_sums_after_16_tiles)
    assert list(faults(suspects, shape(), torch.bfloat16, chunk=8192)) == ["linear_attention"]


@pytest.mark.skipif(not ON_GPU, reason="the interpreter would take minutes at these sizes")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recipe", ["tiny", "small", "wyrm", "qwen2-0.5b-dsrn-moda", "qwen2-7b-dsrn"])
def test_the_triton_kernels_pass_at_each_recipes_sizes(recipe, dtype):
    assert faults(BACKENDS["triton"], load_config(recipe, ["data.train=unused"]).model, dtype, 8192) == {}


@pytest.mark.skipif(not ON_GPU or torch.cuda.get_device_capability() < (8, 9), reason="it needs a GPU with fp8")
@pytest.mark.parametrize("recipe", ["qwen2-0.5b-dsrn", "qwen2-7b-dsrn"])
def test_the_fp8_kernels_pass_at_each_recipes_sizes(recipe):
    model = load_config(recipe, ["data.train=unused"]).model
    assert not any(verdicts(BACKENDS["triton"], model, torch.bfloat16, DEVICE, 8192, fp8=True).values())
