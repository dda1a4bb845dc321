"""Muon's iteration, and its stacks on several ranks. test_layouts.py holds whole runs to one plain process."""

import math

import pytest
import torch

from longcarry.configs.load import load_config
from longcarry.kernels.checks import relative_error
from longcarry.launch.optim import dealing, muon, optimizer
from longcarry.launch.optim.muon import iteration_dtype, orthogonalised
from tests.launch.plain import newton_schulz
from tests.launch.ranks import on_ranks
from tests.launch.test_engine import random_rows, started, whole
from tests.marks import thorough

GPU_DTYPE = iteration_dtype(torch.bfloat16, torch.device("cuda"))
SPECTRA = {
    "flat": lambda index: index**0,
    "1/i": lambda index: 1 / index,
    "1/i^2": lambda index: 1 / index**2,
    "six decades": lambda index: 1e-6 ** (index / len(index)),
    "a spike over noise": lambda index: (index == 1) + 3e-3,
    "rank 1": lambda index: 1.0 * (index == 1),
}
each_shape = pytest.mark.parametrize("shape", [(96, 512), (512, 96), (96, 96), (96, 64)], ids=str)


def gradient_with(spectrum, shape):
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=generator), full_matrices=False)
    return left * SPECTRA[spectrum](torch.arange(1.0, min(shape) + 1)) @ right


def distance(actual, expected):
    return (actual.double() - expected).norm() / expected.norm()


def as_on_a_gpu(gradient):
    return orthogonalised(gradient[None].bfloat16(), GPU_DTYPE)[0]


@pytest.mark.parametrize("shape", [(12, 40), (40, 12), (12, 12)])
def test_the_direction_is_torchs(shape):
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.optim.Muon([weight], lr=1, adjust_lr_fn="match_rms_adamw").step()
    ours = 0.2 * max(shape) ** 0.5 * orthogonalised(weight.grad[None], torch.float32)[0]
    assert relative_error(ours, -weight) < 3e-2  # torch's is in bf16


@each_shape
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_in_half_precision_it_is_closer_to_fp64_than_the_usual_iteration_in_bf16(spectrum, shape):
    gradient = gradient_with(spectrum, shape)
    exact = newton_schulz(gradient.double())
    ours = as_on_a_gpu(gradient)
    assert distance(ours, exact) < distance(newton_schulz(gradient.bfloat16()), exact)
    assert torch.linalg.matrix_norm(ours.float(), 2) < 1.22  # the exact iteration reaches 1.2024


def test_without_the_restart_it_would_not_be(monkeypatch):
    monkeypatch.setattr(muon, "GRAM_RUNS", (5,))
    gradient = gradient_with("1/i^2", (96, 512))
    exact = newton_schulz(gradient.double())
    assert not distance(as_on_a_gpu(gradient), exact) < distance(newton_schulz(gradient.bfloat16()), exact)


@each_shape
def test_each_matrix_of_a_stack_has_its_own_scale_even_beyond_fp16s_range(shape):
    gradient = gradient_with("1/i", shape)
    scales = torch.tensor([1, 2.0**-20, 2.0**30, 0]).view(-1, 1, 1)
    plain, tiny, huge, zero = orthogonalised((scales * gradient).bfloat16(), GPU_DTYPE)
    assert torch.equal(tiny, plain) and torch.equal(huge, plain) and not zero.any()


def one_update(ranks, config, stack_values):
    dealing.STACK_VALUES = stack_values
    engine = started(config, ranks)
    before = whole(engine, "weight")
    rows = random_rows(ranks.size, 16)
    own = type(rows)(*(array[ranks.rank :][:1] for array in rows))
    engine.backward(engine.forward(own, engine.zero_state()).loss)
    norm = engine.step({"backbone": 0.5, "memory": 0.5})
    return norm, before, whole(engine, "weight"), whole(engine, "exp_avg")


# Most of these matrices need a spacer, and four ranks do not divide them.
ODD = ["model.hidden_size=18", "model.num_attention_heads=3", "model.num_key_value_heads=1"]
ODD += ["model.intermediate_size=37", "model.dsrn.state_dim=7", "model.num_hidden_layers=4", "model.moda=null"]


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize(
    ("ranks", "precision", "offload", "stack_values"),
    [(1, "bf16", False, 1400), (3, "bf16", False, 2**27), (2, "bf16", True, 1), thorough(4, "fp32", False, 1)],
)
def test_every_matrix_gets_its_own_update_of_the_clipped_gradient(
    config_file, zero, ranks, precision, offload, stack_values
):
    layout = [f"train.zero={zero}", f"train.precision={precision}", f"train.offload_optimizer={offload}"]
    # Without momentum, the first moment is the gradient.
    settings = "optimizer={name: muon, momentum: 0, betas: [0, 0.9], weight_decay: 0.1, clip: 0.25}"
    config = load_config(str(config_file), [*ODD, *layout, settings, "data.chunks_per_step=1"])
    norm, before, after, gradients = on_ranks(ranks, one_update, config, stack_values)[-1]
    assert norm > 0.25
    assert math.hypot(*(gradient.norm() for gradient in gradients.values())) == pytest.approx(0.25, rel=1e-2)
    matrices = [name for name, weight in before.items() if optimizer.takes_muon(config, name, weight.shape)]
    assert len(matrices) > 28
    for name in matrices:
        direction = gradients[name].bfloat16() if precision == "bf16" else gradients[name]
        update = 0.2 * max(direction.shape) ** 0.5 * newton_schulz(direction.double())
        assert relative_error(after[name], 0.95 * before[name] - 0.5 * update) < 1e-3, name
