import gc
import re
from unittest import mock

import pytest
import torch

from longcarry.configs.load import load_config
from longcarry.launch.cli import main
from longcarry.launch.plan.memory import lasting_memory
from longcarry.launch.plan.saving import checkpoint_size
from longcarry.launch.plan.work import work_of
from longcarry.model.memory import Injector
from longcarry.model.moda import MoDA
from tests.launch.ranks import on_ranks, train
from tests.launch.test_engine import random_rows, started


def bytes_in_tensors():
    gc.collect()
    tensors = [x for x in gc.get_objects() if issubclass(type(x), torch.Tensor)]
    tensors += [x.grad for x in tensors if x._base is None and x.is_leaf and x.grad is not None]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


def held_between_passes(ranks, config):
    before = bytes_in_tensors()
    engine = started(config, ranks)
    states = [engine.zero_state() for _ in range(config.data.lanes // ranks.size)]
    engine.backward(engine.forward(random_rows(1, 16), states[0]).loss)
    return bytes_in_tensors() - before


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_the_memory_estimate_is_within_a_tenth_of_what_a_rank_holds(zero, precision):
    config = load_config("tiny", [f"train.zero={zero}", f"train.precision={precision}", "data.chunk=16"])
    measured = on_ranks(2, held_between_passes, config)[0]
    estimate = sum(lasting_memory(work_of(config, 2)).values())
    print(f"estimate / measured: {estimate / measured:.3f}")
    assert estimate == pytest.approx(measured, rel=0.1)


@pytest.fixture(scope="module")
def tiny_run(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("tiny")
    train("tiny", run_dir, "train.steps=1", "eval.tokens=1")
    return run_dir


@pytest.fixture
def check(capsys, tmp_path, monkeypatch):
    """Returns the output. It runs in an empty folder, and without the audit, which is slow."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("longcarry.launch.checking.audit", lambda model: {})

    def output_of(*arguments):
        main(["check", *map(str, arguments)])
        return capsys.readouterr().out

    return output_of


def test_the_checkpoints_size_is_estimated(tiny_run):
    size = sum(file.stat().st_size for file in tiny_run.glob("checkpoints/*/*/*"))
    assert checkpoint_size(work_of(load_config("tiny"), 1)) == pytest.approx(size, rel=0.03)


def test_check_reports_on_a_7b_run_and_writes_nothing(config_file, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["check", "qwen2-7b-dsrn", f"data.train={config_file.parent}/train", "--gpus", "48", "model.eos_token_id=256"])
    output = capsys.readouterr().out
    for fact in ("4,194,304 tokens a step", "100% are repeats", "filler: 11%", '"stage": 1', "cut-invariant: holds"):
        assert fact in output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--gpus=7"], "7 ranks cannot share"), (["model.vocab_size=99"], "use 257 or more")]
)
def test_check_refuses_what_train_would(config_file, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["check", str(config_file), *arguments])


@pytest.mark.parametrize(
    ("keys", "absent"),
    [
        ([], "data.train is not given"),
        (["data.train=shards"], "data.train names shards, which does not exist"),
        (["data.train=shards/*.tar"], "data.train names shards/*.tar, which does not exist"),
    ],
)
def test_check_plans_a_run_before_there_are_shards(check, tmp_path, keys, absent):
    output = check("qwen2-7b-dsrn", *keys, "--gpus", 64, "--gpu-memory", 38, "checkpoint.milestones=10000")
    facts = ["calculated, not measured", "chosen: train.zero=3", '"stage": 3', "GPU-hours", "3 kept, 5 milestones"]
    for fact in (*facts, "efficiency: ", "a save stalls: ", absent, "NOT CHECKED"):
        assert fact in output
    assert list(tmp_path.iterdir()) == []


def test_without_shards_check_still_refuses_all_else(check, config_file, tiny_run, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/metrics.jsonl").touch()
    shards = config_file.parent / "train"
    branch = f"checkpoint.branch_from={tiny_run}"
    for arguments, message in [
        (["train.stepz=1"], "unknown key"),
        (["--gpus=8,11"], "11 ranks cannot share"),
        (["--gpus", 8, 16], "commas"),
        (["train.zero=3", "train.hpz=3", "--gpus=8"], "does not divide the number of ranks"),
        (["model.vocab_size=null"], "give it, or data.tokenizer"),
        (["data.train=empty"], "not a folder of shards"),
        (["data.train=empty/*.tar"], "not a folder of shards"),
        ([f"data.train.made={shards}", "model.vocab_size=99"], "use 257 or more"),
        ([f"data.validation={shards}", "model.vocab_size=99"], "use 257 or more"),
        (["run_dir=taken"], "would overwrite"),
        ([f"run_dir={tiny_run}"], "cannot go on without its shards"),
        (["checkpoint.branch_from=empty"], "neither a checkpoint nor a run"),
        ([branch, "model.window=32"], "model.window was 64"),
        ([branch, "train.steps=1"], "counts on from the branch"),
    ]:
        with pytest.raises(SystemExit, match=message):
            check("tiny", "data.train=shards", *arguments)
    assert "NOT CHECKED" in check("tiny", "data.train=shards", branch)


def test_several_numbers_of_gpus_give_one_table_for_the_stated_links(check):
    def efficiencies(*options):
        output = check("qwen2-0.5b-dsrn", "--gpus=1,8,256", *options)
        assert output.count("GPU-hours") == 1 and "context_parallel=2" in output
        return [float(figure) for figure in re.findall(r"s +([\d.]+)%", output)]

    alone, in_a_node, across_nodes = efficiencies()
    assert alone == 100 > in_a_node > across_nodes
    for slower in ("--link-between=5", "--link-ring=45"):
        figures = efficiencies(slower)
        assert figures[1] == in_a_node and figures[2] < across_nodes
    assert efficiencies("--link-inside=35")[1] < in_a_node


def test_check_says_when_no_layout_fits(check):
    assert "DOES NOT FIT" in check("qwen2-7b-dsrn", "--gpus=1")


def sees_the_future(self, soft, *rest, itself=MoDA.forward):
    return itself(self, soft + 1e-4 * soft.roll(-1, 1), *rest)


def ignores_starts(self, x, starts, state, ring, itself=Injector.compute):
    return itself(self, x, torch.zeros_like(starts), state, ring)


def forgets_at_cuts(self, x, starts, state, ring, itself=Injector.compute):
    return itself(self, x, starts, state | {"c": torch.zeros_like(state["c"])}, ring)


@pytest.mark.parametrize(
    ("layer", "method", "edited", "broken"),
    [
        (MoDA, "forward", sees_the_future, "causal"),
        (Injector, "compute", ignores_starts, "isolated$"),
        (Injector, "compute", forgets_at_cuts, "cut-invariant$"),
    ],
)
def test_the_audit_finds_a_leak_in_an_edited_model(config_file, layer, method, edited, broken):
    with mock.patch.object(layer, method, edited), pytest.raises(SystemExit, match=f"it is not {broken}"):
        main(["check", str(config_file)])
