import json
import re

import pytest

from longcarry.configs.data import command_line_source
from longcarry.configs.errors import UserError
from longcarry.configs.explain import all_keys
from longcarry.configs.load import dump_config, load_config, recipe_names
from tests.support import ROOT


def load_text(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    return load_config(str(tmp_path / "mine.yaml"), overrides)


def test_the_recipes():
    qwen2 = ["qwen2-0.5b-dsrn", "qwen2-0.5b-dsrn-long", "qwen2-0.5b-dsrn-moda", "qwen2-7b-dsrn"]
    assert {*qwen2, "small", "tiny", "wyrm"} <= set(recipe_names())


@pytest.mark.parametrize("recipe", recipe_names())
def test_a_dumped_config_loads_as_itself(tmp_path, recipe):
    shape = {
        "vocab_size": 9,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 6,
        "num_attention_heads": 2,
    }
    (tmp_path / "config.json").write_text(json.dumps(shape | {"model_type": "qwen2"}))
    source = [f"model.init_from={tmp_path}"] if "staged" in recipe else []
    config = load_config(recipe, ["data.train=null: no # 12:00", *source])
    assert load_text(tmp_path, dump_config(config)).model_copy(update={"run_dir": config.run_dir}) == config
    assert config.train.carry == "exact" or config.data.chunk >= 4 * config.model.window


@pytest.mark.parametrize("typed", ["12:00:00", "1e-4", "no", "007", "2027-01-04", "1_0", "été"])
def test_text_stays_as_typed(tmp_path, typed):
    assert load_text(tmp_path, f"base: tiny\nrun_dir: {typed}").run_dir == typed
    assert load_config("tiny", [f"run_dir={typed}"]).run_dir == typed


def test_numbers_mean_what_was_typed(tmp_path):
    config = load_text(tmp_path, "base: tiny\noptimizer: {lr: 1e-4}\ntrain: {steps: 010}\neval: {tokens: 1_000}")
    assert (config.optimizer.lr, config.train.steps, config.eval.tokens) == (1e-4, 10, 1000)
    assert load_config("tiny", ["train.steps=1e4", "eval.tokens=2.5e6"]).train.steps == 10_000


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n\n")])
def test_a_file_as_people_save_it(tmp_path, encoding, newline):
    text = "# größer\nbase: tiny\ntrain:\n  steps: 7".replace("\n", newline)
    assert load_text(tmp_path, text, encoding=encoding) == load_config("tiny", ["train.steps=7", "run_dir=runs/mine"])


def test_overrides_reach_lists_sections_and_switches():
    model = load_config("wyrm", ["data.train=x", "model.dsrn.half_life=[2, 64]", "model.moda=null"]).model
    assert (model.dsrn.half_life, model.dsrn.stride, model.moda) == ((2, 64), 4, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  steps: 1\n  steps: 2", "line 4: train.steps is given twice"),
        ("train: {steps: 12:00:00}", "train.steps: Input should be a valid integer"),
        ("train: {steps: 1.5}", "train.steps: Input should be a valid integer"),
        ("train: {steps: 0}", "train.steps: Input should be greater than 0"),
        ("optimizer: {lr: nan}", "optimizer.lr: Input should be a finite number"),
        ("train: {stpes: 3}", "unknown key train.stpes; did you mean train.steps?"),
        ("lr: 3", "did you mean optimizer.lr?"),
        ("train.steps: 3", "nest the parts"),
        ("train: {precision: fp16}", "train.precision: Input should be 'bf16' or 'fp32', not 'fp16'"),
        ("train: {carry: exact}", "use data.chunks_per_step=2 or more"),
        ("data: {train: {web: {path: a, wieght: 2}}}", "data.train.web.wieght; did you mean data.train.web.weight?"),
        ("data: {ramp: [[9, 1], [3, 1]]}", "with rising steps"),
        ("train: {micro_batch: 0}", "train.micro_batch: use auto or a whole number above 0, not '0'"),
        ("train: {fp8: true}", "train.fp8 needs train.precision=bf16"),
        ("train: {fp8: true, precision: bf16}\ndata: {chunk: 100}", "train.fp8 needs multiples of 16"),
        ("train: 3", "train is a section"),
        ("model: {num_key_value_heads: 3}", "must divide num_attention_heads=4; use one of [1, 2, 4]"),
        ("model: {hidden_size: 100}", "use a multiple of 8"),
        ("model: {dsrn: {stride: 5}}", "leaves no injector"),
        ("model: {dsrn: {gate_bias_init: 0}}", "half_life replaces gate_bias_init"),
        ("model:\n  dsrn:\n    # stride: 1\n", "line 3: model.dsrn has no value"),
        ("train:\n\tsteps: 3", "is not valid YAML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_text(tmp_path, f"base: tiny\n{text}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tinny"], "the recipes are qwen2-0.5b-dsrn, "),
        (["wyrm"], "data.train is required; make shards with"),
        (["tiny", "train.steps"], "an override is key=value"),
        (["tiny", "data.train.web=null"], "data.train has no source web to drop; it has main"),
        (["tiny", "data.train.main=null"], "data.train: has no source"),
        (["tiny", "data.train="], "an override is key=value"),
    ],
)
def test_a_wrong_command_line_is_named(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(arguments[0], arguments[1:])


@pytest.mark.parametrize("key", ["train", "validation"])
def test_a_whole_mixture_replaces_and_a_dotted_key_edits(tmp_path, key):
    def sources(*overrides, text=""):
        data = load_text(tmp_path, f"base: old.yaml\n{text}", *(f"data.{key}{one}" for one in overrides)).data
        return {name: (source.path, source.weight) for name, source in getattr(data, key).items()}

    (tmp_path / "old.yaml").write_text(f"base: tiny\ndata: {{{key}: {{a: x, b: {{path: y, weight: 3}}}}}}")
    assert sources("={b: z}") == sources(text=f"data: {{{key}: {{b: z}}}}") == {"b": ("z", 1)}
    assert sources(".a.weight=2", ".b.path=z") == {"a": ("x", 2), "b": ("z", 3)}
    assert sources(".b=null") == sources(".a=null", ".b=null", ".a=x") == {"a": ("x", 1)}
    assert sources("=x", ".weight=2") == sources("=x", ".main.weight=2") == {"main": ("x", 2)}
    assert sources("=x", ".b=y") == {"main": ("x", 1), "b": ("y", 1)}


def test_a_password_is_told_from_a_port_and_is_not_repeated():
    for url in ("http://127.0.0.1:80/a@b", "http://[::1]:80/a@b", "hf://datasets/a/b@main/c", "s3://a/b:c@d"):
        assert command_line_source([url], field=None).path == url
    for url in ("s3://key:secret/x@bucket/a", "s3://key:/secret@bucket/a", "s3://key:12secret/x@bucket/a"):
        with pytest.raises(UserError, match="takes no password") as refusal:
            command_line_source(["a", url])
        assert "secret" not in str(refusal.value)


def test_a_base_is_found_beside_its_file_and_may_share_its_name(tmp_path):
    (tmp_path / "tiny").mkdir()  # such as a run folder
    (tmp_path / "shared.yaml").write_text("base: tiny\nseed: 5\nrun_dir: shared")
    assert load_text(tmp_path, "base: shared.yaml").seed == 5
    with pytest.raises(UserError, match="its own base"):
        load_text(tmp_path, "base: mine.yaml")


def test_the_manual_lists_every_key():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    keys = list(all_keys())
    leaves = [
        key for key in keys if "validation." not in key and not any(other.startswith(f"{key}.") for other in keys)
    ]
    assert [key for key in leaves if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(("heads", "depth_heads"), [(4, 2), (9, 3), (7, 1)])
def test_the_depth_heads_fit_the_query_heads_by_default(heads, depth_heads):
    shape = f"model={{hidden_size: {heads * 8}, num_attention_heads: {heads}, num_key_value_heads: 1}}"
    assert load_config("tiny", [shape, "model.moda=null", "model.moda={}"]).model.moda.depth_kv_heads == depth_heads
