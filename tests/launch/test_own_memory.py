"""The example memory, and edits of it, through all that longcarry does with a model."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from longcarry.configs.errors import UserError
from longcarry.configs.load import dump_config, load_config
from longcarry.data.tokenizer import BYTES
from longcarry.kernels.checks import relative_error
from longcarry.launch.cli import main
from longcarry.launch.saved import open_model
from longcarry.model.audit import randomise_weights
from longcarry.model.block import Execution
from longcarry.model.claims import claims_of
from longcarry.model.decoder import Decoder
from longcarry.model.state import State
from longcarry.model.weights import initial_weight, parameters_by_part
from tests.launch.plain import saved_tensors
from tests.launch.ranks import board_points, column, command, metrics, on_ranks, train, try_to_train
from tests.launch.test_export import FRESH
from tests.launch.test_layouts import assert_as_one_plain_process, rewind
from tests.model.trained import load, logits_of, random_model, random_tokens
from tests.support import ROOT

EXAMPLE = ROOT / "examples/min_gru.py"
ALONE = ["model.dsrn=null", "model.moda=null", "model.sinks=0"]  # without its memory, this is a stock Qwen2


def using(file=EXAMPLE, name="gru"):
    return [f"model.memories.{name}.file={file}", f"model.memories.{name}.stride=1", f"model.memories.{name}.width=6"]


def edited(folder, old, new):
    text = EXAMPLE.read_text()
    assert old in text
    (folder / "edited.py").write_text(text.replace(old, new))
    return folder / "edited.py"


def test_the_example_is_short_and_its_config_passes_the_audit(capsys):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    main(["check", str(EXAMPLE.with_suffix(".yaml"))])
    output = capsys.readouterr().out
    assert "gru 49,280" in output
    assert output.count(": holds") == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bias, starts,", "bias, starts & False,", "it is not isolated$"),
        ("return self.read(h)", "return self.read(h - h.mean(0))", "isolated"),
        ("return self.read(h)", "return self.read(h.roll(-1, 1))", "it is not causal"),
        ('{"h": h_last}', '{"h": 0 * h_last}', "it is not cut-invariant$"),
        ('{"h": h_last}', '{"h": h_last.bfloat16()}', r"got h as torch.float32 \[1, 6\], but leaves it as torch.bfl"),
        (".mean(1)}", ".mean()}", "one value for each row"),
        ('"gate_bias": Weight', '# "gate_bias": Weight', "nobody claims the parameter injectors.gru_0.gate_bias"),
        ("self.gate_bias = ", "_ = ", "its module has no such parameter"),
        ("self.read(h),", "self.read(F.dropout(h, 0.1, self.training)),", "draws random numbers"),
        ("(width)\n", "(width).requires_grad_(False)\n", "give its Weight learns=False"),
        ("(width)\n", "(width)\n        self.masks = [parameter(2).data]\n", "gru_0.masks holds a tensor"),
        ("(width)\n", "(width)\n        self.mask = nn.Buffer(parameter(2).data)\n", "gru_0.mask holds a tensor"),
        ("def state_shapes", "def shapes", "must define state_shapes"),
        ("(InjectedMemory[Options])", "", "must define one subclass of InjectedMemory"),
    ],
)
def test_check_catches_a_mistake_in_it(config_file, tmp_path, old, new, message):
    with pytest.raises(SystemExit, match=message):
        main(["check", str(config_file), *ALONE, *using(edited(tmp_path, old, new))])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.memories.gru.widht=3", "did you mean model.memories.gru.width"),
        ("model.memories.gru.width=0", "model.memories.gru.width: Input should be greater than 0"),
        ("model.memories.gru.stride=3", "leaves no injector in 2 layers"),
        ("model.memories.gru.file=nowhere.py", "there is no file"),
        (f"model.memories.dsrn.file={EXAMPLE}", "model.memories.dsrn: name a memory"),
    ],
)
def test_a_wrong_key_is_named(config_file, key, message):
    with pytest.raises(UserError, match=message):
        load_config(str(config_file), [*using(), key])


def test_a_file_saved_on_windows_is_the_same_memory(config_file, tmp_path):
    (tmp_path / "gru.py").write_text(EXAMPLE.read_text(), encoding="utf-8-sig", newline="\r\n")
    plain, windows = (load_config(str(config_file), using(file)).model for file in (EXAMPLE, tmp_path / "gru.py"))
    assert plain.memories["gru"].code == windows.memories["gru"].code


def test_a_weight_can_avoid_muon_and_decay(config_file, tmp_path):
    file = edited(tmp_path, "Weight(constant(0))", "Weight(constant(1e6), muon=False, decay=False)")
    train(config_file, tmp_path / "run", *using(file), "optimizer.name=muon", "train.steps=1", "data.validation=null")
    saved = saved_tensors(tmp_path / "run", 1)
    assert ("injectors.gru_0.read.weight", "exp_avg_sq") in saved
    assert ("injectors.gru_0.write.weight", "exp_avg_sq") not in saved
    assert (saved["injectors.gru_0.read.weight", "weight"] - 1e6).abs().max() < 1  # decay would take 1,000


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.read(h),", "self.read(F.dropout(h, 0.1, self.training)),", "draws random numbers"),
        ('starts, state["h"],', 'starts, state["h"].detach(),', "no gradient reaches the state layers.0.gru.h"),
    ],
)
def test_training_refuses_what_would_make_its_gradient_wrong(config_file, tmp_path, old, new, message):
    job = try_to_train(config_file, tmp_path / "run", *using(edited(tmp_path, old, new)), "train.carry=exact")
    assert job.failed
    assert message in job.output


def test_a_scalar_a_fixed_weight_an_alias_and_a_metrics_name_all_work(config_file, tmp_path):
    text = EXAMPLE.read_text()
    for old, new in {
        "from torch": "from pydantic import Field\nfrom torch",
        "float = -3.0": 'float = Field(-3.0, alias="lambda")',
        "parameter(width)\n": "parameter(width)\n        self.scale = parameter()\n",
        "self.read(h),": "self.scale * self.read(h),",
        '"gate_bias": Weight(constant(self.options.gate_bias)),': (
            '"gate_bias": Weight(constant(self.options.gate_bias), learns=False), "scale": Weight(constant(1)),'
        ),
    }.items():
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "odd.py").write_text(text)
    keys = [*using(tmp_path / "odd.py", "tokens"), "model.memories.tokens.lambda=-2", "train.frozen_steps=2"]
    train(config_file, tmp_path / "run", *keys, "train.zero=3", ranks=2)
    main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "out"), "--trust-code"])
    injector = open_model(str(tmp_path / "out"), trust_code=True)[0].injectors["tokens_1"]
    assert injector.gate_bias.tolist() == [-2] * 6
    assert not injector.gate_bias.requires_grad
    assert injector.scale.shape == ()
    assert injector.scale != 1


def test_a_copied_config_is_refused_where_its_file_and_its_code_differ(config_file, tmp_path):
    file = edited(tmp_path, "-3.0", "-2.0")
    (tmp_path / "copy.yaml").write_text(dump_config(load_config(str(config_file), using(file))))
    assert load_config(str(tmp_path / "copy.yaml")).model.memories["gru"].gate_bias == -2
    edited(tmp_path, "-3.0", "-1.0")
    with pytest.raises(UserError, match=r"gru\.code differs from"):
        load_config(str(tmp_path / "copy.yaml"))


def errors_of_the_guarantees(ranks, config_file):
    from longcarry.launch.engine.engine import Engine
    from longcarry.launch.trainer.dry_step import start_engine

    config = load_config(str(config_file), [*using(), "train.zero=3"])
    weights = randomise_weights(Decoder(config.model)).state_dict()
    engine = Engine(config, Execution(), 1, ranks)
    start_engine(engine, lambda name, _: weights[name])
    tokens = random_tokens(1, 60, seed=ranks.rank) % 256
    starts = torch.isin(torch.arange(60), torch.tensor([0, 25]))[None]

    @torch.no_grad()
    def logits(part, chunk):
        state = engine.zero_state()
        results = []
        for piece in zip(tokens[:, part].split(chunk, 1), starts[:, part].split(chunk, 1), strict=True):
            result, _, state, _ = engine.call(*piece, state)
            results.append(result)
        return torch.cat(results, 1)

    whole = logits(slice(60), 60)
    return {
        "causal": relative_error(logits(slice(40), 60), whole[:, :40]),
        "isolated": relative_error(logits(slice(25, 60), 60), whole[:, 25:]),
        "cut-invariant": relative_error(logits(slice(60), 7), whole),
    }


def test_on_two_ranks_it_is_causal_isolated_and_cut_invariant(config_file):
    for errors in on_ranks(2, errors_of_the_guarantees, config_file):
        assert max(errors.values()) < 1e-5, errors


@pytest.mark.parametrize(
    "options",
    [
        "train.zero=1 optimizer.name=muon",
        "train.zero=2 train.activation_checkpointing=true",
        "train.zero=3 train.carry=exact train.frozen_steps=2",
    ],
)
def test_on_two_ranks_it_trains_as_one_plain_process(config_file, tmp_path, options):
    memories = [*using(), *using(name="second")]
    lines = train(config_file, tmp_path, *memories, "train.micro_batch=2", *options.split(), ranks=2)
    load_config(str(tmp_path), trust_code=True)
    assert_as_one_plain_process(tmp_path, lines)


@pytest.fixture(scope="module")
def run(config_file, tmp_path_factory):
    """A staged run on two ranks, whose memory leaves a mark wherever its code runs. Its file is then gone."""
    folder = tmp_path_factory.mktemp("own")
    file = edited(folder, "class Options", f"open({str(folder / 'mark')!r}, 'w').close()\n\n\nclass Options")
    job = try_to_train(config_file, folder / "run", *ALONE, *using(file), "train.frozen_steps=3", ranks=2)
    assert not job.failed, job.output
    (folder / "log").write_text(job.output)
    file.unlink()
    return folder / "run"


def trusting(*arguments):
    job = command(1, *arguments, "--trust-code")
    assert not job.failed, job.output
    return job.output


pytestmark = pytest.mark.xdist_group("own memory")


def test_it_learns_alone_while_the_backbone_is_frozen_and_is_logged(run):
    model = load_config(str(run), trust_code=True).model
    weights = {name: x for (name, slot), x in saved_tensors(run, 3).items() if slot == "weight"}
    moved = {name for name, x in weights.items() if not torch.equal(x, initial_weight(model, 0, name, x.shape))}
    assert moved == {name for name, claim in claims_of(model).items() if claim.owner == "gru"}
    assert len(moved) == 6
    assert "gru after layer 1: read-out" in (run.parent / "log").read_text()
    assert len(board_points(run, "gru_h_norm/layer_01")) == 6


def test_it_resumes_on_another_layout_from_the_runs_own_copy(run, tmp_path):
    copy = rewind(run, tmp_path / "copy")
    trusting("train", copy, "train.zero=3")
    assert column(metrics(copy), "loss") == pytest.approx(column(metrics(run), "loss"), rel=1e-4)


def test_a_run_refuses_an_edited_file_but_not_a_moved_one(config_file, run, tmp_path):
    copy = rewind(run, tmp_path / "copy")
    keys = [*ALONE, "train.frozen_steps=3"]
    refused = try_to_train(config_file, copy, *keys, *using())
    assert refused.failed
    assert "model.memories.gru.code, the text of that memory's file, has changed" in refused.output
    assert "config.yaml --trust-code" in refused.output
    (tmp_path / "moved.py").write_text("\n".join(load_config(str(run)).model.memories["gru"].code))
    assert column(train(config_file, copy, *keys, *using(tmp_path / "moved.py")), "step")[-1] == 6


def test_eval_measures_its_gain(config_file, run, tmp_path):
    trusting("eval", run, "--data", config_file.parent / "validation", "--out", tmp_path, "--lanes=5", "--recall")
    result = json.loads((tmp_path / "eval.json").read_text())
    assert result["loss"] == pytest.approx(metrics(run)[-1]["val_loss"], rel=1e-4)
    assert abs(result["memory_gain"]) > 1e-4


@pytest.fixture(scope="module")
def exported(run):
    assert "trust_remote_code=True" in trusting("export", run, "--out", run.parent / "export")
    return run.parent / "export"


def test_its_export_reproduces_its_logits_in_a_fresh_process(run, exported):
    tokens = random_tokens(2, 40) % 256
    save_file({"tokens": tokens}, run.parent / "tokens")
    subprocess.run([sys.executable, "-c", FRESH], cwd=run.parent, check=True)
    model, _ = open_model(str(run), trust_code=True)
    assert relative_error(load_file(run.parent / "logits")["logits"], logits_of(model, tokens)) < 1e-5
    assert json.loads((exported / "config.json").read_text())["memories"]["gru"]["file"] == "edited.py"
    assert "with gru" in (exported / "README.md").read_text()


def test_it_generates_what_one_pass_predicts(run, exported):
    model, _ = open_model(str(run), trust_code=True)
    tokens = list(b"abc")
    for _ in range(12):
        tokens.append(int(logits_of(model, torch.tensor([tokens]))[0, -1].argmax()))
    assert load(exported).generate(torch.tensor([tokens[:3]]), max_new_tokens=12)[0].tolist() == tokens
    text = BYTES.decode(tokens).rstrip("\ufffd")  # the command holds back a character that is not yet whole
    assert text in trusting("generate", exported, "--prompt=abc", "--tokens=12")


def test_stored_code_runs_only_when_it_is_asked_for(config_file, run, exported, tmp_path):
    mark = run.parent / "mark"
    mark.unlink(missing_ok=True)
    (tmp_path / "derived.yaml").write_text(f"base: {run}\nrun_dir: {tmp_path}/derived")
    commands = [
        ["train", run],
        ["check", tmp_path / "derived.yaml"],
        ["train", config_file, f"run_dir={tmp_path}/new", f"model.init_from={exported}", *ALONE],
        ["eval", run, "--data", config_file.parent / "validation"],
        ["export", run, "--out", tmp_path / "out"],
        ["convert", exported, "--out", tmp_path / "out"],
        ["generate", exported, "--prompt=a"],
    ]
    for arguments in commands:
        job = command(1, *arguments)
        assert job.failed and "add --trust-code" in job.output, job.output
    assert not command(1, "inspect", run).failed
    assert not mark.exists()
    trusting("check", run)
    assert mark.exists()


def test_a_runs_config_cannot_name_a_file_to_run(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "other.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w').close()")
    (copy / "other.yaml").write_text(f"base: {run}\nmodel: {{memories: {{other: {{file: other.py, stride: 1}}}}}}")
    (copy / "config.yaml").write_text("base: other.yaml")
    with pytest.raises(SystemExit, match=r"--trust-code|has no code"):
        main(["check", str(copy)])
    assert not (tmp_path / "mark").exists()


def test_it_is_added_to_a_trained_model_only_if_that_changes_no_logit(tmp_path):
    original = random_model()
    original.save_pretrained(tmp_path / "source")
    main(["convert", str(tmp_path / "source"), "--out", str(tmp_path / "out"), *using()])
    model, _ = open_model(str(tmp_path / "out"))
    assert parameters_by_part(model.config)["gru"] > 0
    assert "layers.3.gru.h" in State.zeros(model.config, 1).tensors()
    tokens = random_tokens(1, 30)
    assert relative_error(logits_of(model, tokens), original(tokens).logits) < 1e-5
    loud = edited(tmp_path, "Weight(constant(0))", "Weight(normal())")
    with pytest.raises(SystemExit, match="would change the logits"):
        main(["convert", str(tmp_path / "source"), "--out", str(tmp_path / "loud"), *using(loud)])
