import math

import pytest
import torch

from longcarry.configs.load import load_config
from longcarry.kernels.checks import relative_error
from longcarry.model.audit import logits_in_chunks
from longcarry.model.decoder import Decoder
from longcarry.model.weights import initialise, parameters_by_part
from tests.support import BACKENDS, DEVICE, lively, packed, shape, zero_state


def fresh(seed=0, **changes):
    return initialise(Decoder(shape(**changes)), seed).to(DEVICE)


def test_an_injector_starts_invisible_and_changes_no_other_weight():
    assert torch.equal(*(logits_in_chunks(model, *packed([30])) for model in (fresh(), fresh(dsrn=None))))


def test_the_seed_picks_the_weights():
    first, again, other = (fresh(seed).layers[1].mlp for seed in (0, 0, 1))
    assert torch.equal(first.up_proj.weight, again.up_proj.weight)
    assert not torch.equal(first.up_proj.weight, other.up_proj.weight)
    assert not torch.equal(first.up_proj.weight, first.gate_proj.weight)


def test_initial_values():
    model = fresh(hidden_size=128, dsrn={"stride": 2, "gate_bias_init": 0.5})
    injector = model.injectors["1"]
    attention = model.layers[1].self_attn
    moda = attention.moda
    constants = [(injector.b_g, 0.5), (injector.lambda_, 0), (injector.norm, 1), (model.norm.weight, 1)]
    constants += [(moda.b_alpha, 0), (moda.b_gamma, -2), (moda.s_lin, 1), (moda.s_depth, 1), (attention.q_proj.bias, 0)]
    assert all((weight == value).all() for weight, value in constants)
    assert relative_error(injector.W_p @ injector.W_p.T, 0.01 * torch.eye(128, device=DEVICE)) < 1e-5
    for weight, deviation in [(moda.W_dk, 0.005), (attention.o_proj.weight, 0.02), (injector.W_z, (3 * 128) ** -0.5)]:
        assert weight.std().item() == pytest.approx(deviation, rel=0.05)
    assert not hasattr(model.layers[0].self_attn.moda, "W_dk")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_half_lives_are_spread_as_asked_even_in_bf16(dtype):
    injector = fresh(dsrn={"stride": 2, "state_dim": 13, "half_life": (1, 4096)}).injectors["1"].to(dtype)
    assert (injector.lambda_ == -4).all()
    silence = torch.zeros(1, 4096, 26, dtype=dtype, device=DEVICE)
    starts = packed([4097])[1][:, 1:]
    state = torch.ones(1, 13, device=DEVICE)
    scan = BACKENDS["triton" if DEVICE.type == "cuda" else "portable"].gated_scan
    states, _ = scan(silence, injector.b_g.float(), starts, state, None, None)
    assert [states[0, 2**n - 1, n].item() for n in range(13)] == pytest.approx([0.5] * 13, rel=0.02)


def test_a_frequent_tokens_gradient_is_not_summed_in_bf16():
    embedding = lively(shape(), dtype=torch.bfloat16).embed_tokens
    embedding(torch.zeros(1, 1024, dtype=torch.int64, device=DEVICE)).sum().backward()
    assert (embedding.weight.grad[0] == 1024).all()


def test_statistics_describe_the_memory_and_the_blends():
    model = fresh(dsrn={"stride": 2, "state_dim": 16, "half_life": (64, 64)})
    output = model(*packed([40]), zero_state(model))
    measured = {name: value.item() for name, value in output.statistics.items()}
    assert measured["dsrn/half_life/1"] == pytest.approx(64, rel=0.1)
    assert measured["dsrn/gate/1"] == pytest.approx(1 - 0.5 ** (1 / 64), rel=0.1)
    assert measured["moda/linear_blend/0"] == pytest.approx(0.5, rel=0.1)
    assert measured["moda/depth_blend/2"] == pytest.approx(1 / (1 + math.e**2), rel=0.1)
    assert "moda/depth_blend/0" not in measured
    one = model(*packed([1]), zero_state(model))
    assert one.statistics["dsrn/h_norm/1"].item() == pytest.approx(one.state.layers[1].memories["h"].norm().item())
    assert one.statistics["dsrn/c_norm/1"].item() == pytest.approx(one.state.layers[1].memories["c"].norm().item())


@pytest.mark.parametrize(("recipe", "size"), [("qwen2-0.5b-dsrn-moda", 494_032_768), ("qwen2-7b-dsrn", 7_615_616_512)])
def test_the_qwen2_recipes_have_qwen2s_size(recipe, size):
    assert parameters_by_part(load_config(recipe, ["data.train=unused"]).model)["backbone"] == size
