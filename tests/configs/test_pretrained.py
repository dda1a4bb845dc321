import json
import re
import shutil

import pytest

from longcarry.configs.errors import UserError
from longcarry.configs.load import dump_config, load_config, load_conversion

# The keys that Qwen2-0.5B-Instruct has, as transformers 4 wrote them.
QWEN2 = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "eos_token_id": 151645,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 21,
}


def source(folder, **changes):
    (folder / "source").mkdir(exist_ok=True)
    (folder / "source/config.json").write_text(json.dumps(QWEN2 | changes))
    return str(folder / "source")


def run_config(folder, *overrides, **changes):
    text = "data: {train: x, lanes: 1, chunk: 8}\ntrain: {steps: 1}"
    (folder / "run.yaml").write_text(text)
    return load_config(str(folder / "run.yaml"), [f"model.init_from={source(folder, **changes)}", *overrides])


def test_the_source_gives_the_shape_and_not_a_chat_models_eos(tmp_path):
    model = run_config(tmp_path).model
    assert (model.hidden_size, model.rope_theta, model.window, model.sinks) == (896, 1e6, 2048, 4)
    assert (model.attention_bias, model.eos_token_id) == (True, None)
    assert run_config(tmp_path, "model.sinks=0", max_position_embeddings=512).model.window == 512
    assert load_conversion(source(tmp_path)).model.window == 32768


def test_a_recipe_with_the_sources_shape_takes_it(tmp_path):
    model = load_config("qwen2-0.5b-dsrn-moda", ["data.train=x", f"model.init_from={source(tmp_path)}"]).model
    assert (model.sinks, model.dsrn.stride, model.eos_token_id) == (4, 4, 151643)


def test_a_source_with_a_window_keeps_it_and_gets_no_sinks(tmp_path):
    model = run_config(tmp_path, use_sliding_window=True, max_window_layers=0).model
    assert (model.window, model.sinks) == (4096, 0)


def test_a_resolved_config_loads_without_its_source(tmp_path):
    config = run_config(tmp_path, "model.dsrn={}")
    (tmp_path / "config.yaml").write_text(dump_config(config))
    shutil.rmtree(tmp_path / "source")
    assert load_config(str(tmp_path / "config.yaml"), [f"run_dir={config.run_dir}"]) == config


def test_a_memory_that_the_source_has_keeps_its_initialisation(tmp_path):
    echo = {"model_type": "echo_hybrid", "dsrn_state_dim": 64, "gate_bias_init": 2.0}
    dsrn = run_config(tmp_path, "model.dsrn.half_life=[1, 64]", **echo).model.dsrn
    assert (dsrn.stride, dsrn.state_dim, dsrn.gate_bias_init, dsrn.half_life) == (4, 64, 2.0, None)


@pytest.mark.parametrize(
    ("override", "changes", "message"),
    [
        ("model.num_hidden_layers=12", {}, "model.num_hidden_layers is 12, but"),
        ("model.rope_theta=1e4", {}, "model.rope_theta is 10000.0, but"),
        ("model.moda.softcap=15", {}, "model.moda.softcap is 15.0, but"),
        ("model.tie_word_embeddings=true", {"tie_word_embeddings": False}, "has a head of its own"),
        ("model.dsrn=null", {"model_type": "echo_hybrid"}, "model.dsrn.stride is null, but"),
        ("model.dsrn.state_dim=8", {"model_type": "echo_hybrid"}, "model.dsrn.state_dim is 8, but"),
        ("model.windw=8", {}, "did you mean model.window?"),
        ("train.steps=8", {}, "convert takes seed and the model.* keys"),
        ("model.init_from=null", {}, "is required"),
    ],
)
def test_a_key_that_would_change_the_logits_is_refused(tmp_path, override, changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_conversion(source(tmp_path, **changes), [override])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 'rope_scaling={"type": "yarn"'),
        ({"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5}}, 'rope_parameters={"rope_type": "llama3"'),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "gelu", "head_dim": 128}, 'hidden_act="gelu", head_dim=128'),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"use_sliding_window": True}, "max_window_layers=21"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"model_type": "llama", "sliding_window": None, "attention_bias": True}, "has attention_bias=true"),
        ({"model_type": "echo_hybrid", "surprise_temperature_alpha": 0.5}, "surprise_temperature_alpha=0.5"),
        ({"model_type": "qwen3"}, "has model_type qwen3"),
        ({"longcarry": {"version": 99}}, "format version 99; upgrade longcarry"),
        ({"hidden_size": 0}, "gives no valid shape: hidden_size"),
        ({"rope_scaling": 2}, "is damaged"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_conversion(source(tmp_path, **changes))


def test_a_path_that_holds_no_model_is_named(tmp_path):
    with pytest.raises(UserError, match=r"cannot get the config\.json of"):
        load_conversion(str(tmp_path))
    with pytest.raises(UserError, match="absent is not a folder"):
        load_conversion(str(tmp_path / "absent"))
