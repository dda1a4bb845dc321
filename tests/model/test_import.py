"""Trained weights come in with their logits unchanged, or are refused."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_conversion
from longcarry.kernels.checks import relative_error
from longcarry.model.weights import assemble, first_weights
from tests.model.trained import BOTH, SIZES, edit_config, export, logits_of, random_model, random_tokens
from tests.support import lively, shape

TOKENS = random_tokens(2, 96)


def imported(folder, *overrides):
    model = load_conversion(str(folder), overrides).model
    return assemble(model, first_weights(model, seed=0))


@pytest.mark.parametrize(
    ("kind", "changes", "shard"),
    [
        ("qwen2", {"tie_word_embeddings": True}, "1GB"),
        ("qwen2", {"tie_word_embeddings": False}, "20KB"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}, "1GB"),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}, "20KB"),
        ("mistral", {"sliding_window": 9, "head_dim": 8}, "1GB"),
    ],
    ids=str,
)
def test_adding_dsrn_and_moda_changes_no_logit(tmp_path, kind, changes, shard):
    original = random_model(kind, **changes)
    original.save_pretrained(tmp_path, max_shard_size=shard)
    model = imported(tmp_path, *BOTH)
    assert relative_error(logits_of(model, TOKENS), original(TOKENS).logits) < 1e-5
    assert (model.lm_head.weight is model.embed_tokens.weight) == original.config.tie_word_embeddings


def test_bf16_weights_under_a_config_of_transformers_4(tmp_path):
    original = random_model()
    for weight in original.parameters():
        weight.data = weight.data.bfloat16()
    original.save_pretrained(tmp_path)
    edit_config(tmp_path, "rope_parameters", "layer_types", rope_theta=500, rope_scaling=None)
    assert relative_error(logits_of(imported(tmp_path), TOKENS), original.float()(TOKENS).logits) < 1e-5


@pytest.mark.parametrize(("depth_heads", "taken"), [(1, [0]), (2, [0, 1]), (4, [0, 0, 1, 1])])
def test_the_depth_path_starts_from_the_first_head_of_each_group(tmp_path, depth_heads, taken):
    random_model().save_pretrained(tmp_path)
    attention = imported(tmp_path, f"model.moda.depth_kv_heads={depth_heads}").layers[2].self_attn
    for new, own in ((attention.moda.W_dk, attention.k_proj), (attention.moda.W_dv, attention.v_proj)):
        assert torch.equal(new, 0.1 * own.weight.view(2, 8, 32)[taken].flatten(0, 1))


def test_an_export_keeps_what_it_has_learned_and_takes_more(tmp_path):
    trained = lively(shape(**SIZES, moda={"linear": False}, tie_word_embeddings=False)).cpu()
    model = imported(export(trained, tmp_path, shard_bytes=50_000), "model.moda.linear=true")
    assert (model.config.window, model.config.sinks, model.config.has_linear_path) == (8, 2, True)
    assert relative_error(logits_of(model, TOKENS), logits_of(trained, TOKENS)) < 1e-6


def test_echo_hybrid_computes_the_published_equations(tmp_path):
    """With a head that has moved away from the embedding under a config that says tied, as its own code leaves it."""
    original = random_model()
    width = SIZES["hidden_size"]
    nn = torch.nn
    weights = {key.replace("model.", "model.backbone."): value for key, value in original.state_dict().items()}
    for index in range(2):
        injector = nn.ModuleDict({"norm_fast": nn.RMSNorm(width, 1e-6), "gru_cell": nn.GRUCell(width, width)})
        injector.update({"linear_pred": nn.Linear(width, width, False), "linear_read": nn.Linear(8, width, False)})
        injector.update({"linear_gate": nn.Linear(width, 8), "linear_memory": nn.Linear(width, 8)})
        injector.surprise_lambda = nn.Parameter(torch.randn(8))
        nn.init.normal_(injector.norm_fast.weight, 1, 0.2)
        weights |= injector.state_dict(prefix=f"model.memory_injectors.{index}.")

        def inject(layer, inputs, stream, own=injector):
            h = torch.zeros(len(stream), width)
            c = torch.zeros(len(stream), 8)
            outputs = []
            for x in stream.unbind(1):
                z, _, r = (own.norm_fast(x) @ own.gru_cell.weight_ih.T + own.gru_cell.bias_ih).chunk(3, -1)
                surprise = (x - own.linear_pred(h)).square().clamp(max=10).mean(-1, keepdim=True)
                h = h.lerp(r.tanh(), z.sigmoid())
                gate = (own.linear_gate(h) + surprise * nn.functional.softplus(own.surprise_lambda)).sigmoid()
                c = c.lerp(own.linear_memory(h).tanh(), gate)
                outputs.append(x + own.linear_read(c))
            return torch.stack(outputs, 1)

        original.model.layers[2 * index + 1].register_forward_hook(inject)
    original.config.save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="echo_hybrid", dsrn_state_dim=8, dsrn_injection_stride=2, tie_word_embeddings=True)
    save_file(weights, tmp_path / "model.safetensors")
    assert relative_error(logits_of(imported(tmp_path, "model.moda={}"), TOKENS), original(TOKENS).logits) < 1e-5


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.norm.weight", None, "norm.weight is missing"),
        ("model.layers.0.self_attn.o_proj.bias", torch.ones(32), "o_proj.bias belongs to nothing"),
        ("model.norm.weight", torch.ones(1), "model.norm.weight gives the shape [1], not [32]"),
        ("lm_head.weight", torch.ones(264, 32), "a head that differs from its embedding"),
    ],
    ids=["missing", "extra", "shape", "head"],
)
def test_weights_that_do_not_fit_their_config_are_refused(tmp_path, key, value, message):
    random_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    weights = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()} | {key: value}
    save_file({name: x for name, x in weights.items() if x is not None}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=re.escape(message)):
        imported(tmp_path)


def test_damaged_and_pickled_weights_are_refused(tmp_path):
    original = random_model()
    original.save_pretrained(tmp_path, max_shard_size="100KB")
    shard = min(tmp_path.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match=f"{shard.name} is damaged"):
        imported(tmp_path)
    shard.unlink()
    with pytest.raises(UserError, match=f"cannot get {shard.name}"):
        imported(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled weights"):
        imported(tmp_path)


def test_a_source_that_has_changed_under_a_resolved_config_is_refused(tmp_path):
    random_model().save_pretrained(tmp_path)
    model = load_conversion(str(tmp_path)).model
    edit_config(tmp_path, rms_norm_eps=1e-5)
    with pytest.raises(UserError, match=r"model\.rms_norm_eps is 0\.001, but"):
        first_weights(model, seed=0)
