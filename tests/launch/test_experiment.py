"""A run is one experiment, which nothing else changes or destroys, and `check` says what `train` would do."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from longcarry.configs.errors import UserError
from longcarry.configs.explain import all_keys
from longcarry.configs.load import load_config
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from longcarry.launch.checkpoint import format as checkpoint_format
from longcarry.launch.cli import main
from longcarry.launch.monitoring.sinks import supersede_after
from longcarry.launch.run import changes
from longcarry.launch.saved import find_model
from longcarry.model.weights import assemble
from tests.launch.ranks import column, command, launch, metrics, train, try_to_train
from tests.runs import counting_documents


@pytest.fixture(scope="module")
def original(config_file, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("original")
    train(config_file, run_dir)
    return run_dir


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_saved(run_dir):
    return list(checkpoint_format.by_step(run_dir / "checkpoints"))


def history(run_dir):
    return [json.loads(line) for line in (run_dir / "history.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "change",
    [
        "optimizer.lr=0.01",
        "optimizer.clip=null",
        "optimizer.warmup_steps=3",
        "data.chunk=32",
        "data.ramp=[[2,1]]",
        "data.lanes=4",
        "train.carry=exact",
        "train.precision=bf16",
        "train.frozen_steps=1",
        "train.skip_spikes=3",
        "seed=1",
    ],
)
def test_a_change_to_what_is_learned_is_refused_unless_it_is_an_amendment(original, verdict, change):
    before = contents(original)
    key = change.partition("=")[0]
    for steps in (6, 9):
        refusal = verdict(original, change, f"train.steps={steps}")
        assert f"holds another experiment:\n  {key} was" in refusal and "add --amend" in refusal
        assert f"To go on as before, train {original / 'config.yaml'}" in refusal
    assert f"amended: {key} was" in verdict(original, change, "train.steps=9", "--amend")
    assert "raise train.steps too" in verdict(original, change, "--amend")
    assert contents(original) == before


def test_the_lists_of_keys_name_only_keys():
    assert {*changes.FREE, *changes.BY_CONTENT, *changes.FIXED} <= {key.replace("NAME", "*") for key in all_keys()}


def test_check_gives_each_verdict(original, run, verdict, config_file, tmp_path):
    new = tmp_path / "new"
    moved = shutil.copytree(config_file.parent / "train", tmp_path / "moved")
    free = ["train.zero=3", "train.micro_batch=1", "eval.every=1", "checkpoint.keep=1", f"data.train={moved}"]
    assert verdict(new).startswith(f"starting {new}")
    assert verdict(original, *free).startswith("nothing to do")
    assert verdict(original, "train.steps=9", *free).startswith(f"resuming from {original}/checkpoints/step-00000006")
    assert verdict(new, f"checkpoint.branch_from={original}", "train.steps=9").startswith("branching from")
    assert "give more than that" in verdict(new, f"checkpoint.branch_from={original}")
    assert "neither a checkpoint nor a run" in verdict(new, "checkpoint.branch_from=nowhere")
    assert "--amend cannot change" in verdict(original, "model.window=9", "train.steps=9", "--amend")
    assert "not a folder that you can write in" in verdict(config_file / "run")
    assert "not at a URL" in verdict("s3://bucket/run")
    (run / "checkpoints/step-00000006/weights/norm.weight.safetensors").unlink()
    assert verdict(run).startswith(f"resuming from {run}/checkpoints/step-00000003")
    assert steps_saved(run) == [3, 6] and not new.exists()


def test_editing_the_runs_own_config_is_a_change_too(run, verdict):
    path = run / "config.yaml"
    path.write_text(path.read_text().replace("lr: 0.02", "lr: 0.5"))
    refusal = verdict(run, "train.steps=9", config=path)
    assert "optimizer.lr was 0.02 and is now 0.5" in refusal
    assert f"To go on as before, undo the change to {path}" in refusal


def test_steps_without_a_checkpoint_are_an_experiment_and_a_start_without_a_step_is_none(run, verdict):
    shutil.rmtree(run / "checkpoints")
    assert "holds another experiment" in verdict(run, "optimizer.lr=0.01")
    (run / "metrics.jsonl").write_text("")
    assert verdict(run, "optimizer.lr=0.01", "model.window=9").startswith("starting")


def test_a_copy_trains_in_its_own_folder_and_keeps_its_finished_model_and_its_rate(original, run):
    before = contents(original)
    with (run / "config.yaml").open("a") as file:
        file.write(f"run_dir: {original}\n")  # as the first release wrote it
    job = command(1, "train", run / "config.yaml", "train.steps=10", "checkpoint.every=1", "checkpoint.keep=1")
    assert not job.failed, job.output
    assert contents(original) == before
    assert steps_saved(run) == [6, 10]
    assert column(metrics(run)[5:], "lr") == pytest.approx([0.002] * 5)
    assert [(start["action"], start["step"]) for start in history(run)] == [("start", 0), ("resume", 6)]
    assert "train.steps was 6 and is now 10" in history(run)[1]["changed"]


def test_a_file_based_on_a_runs_config_is_another_run(run, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"base: {run}/config.yaml")
    assert load_config(str(tmp_path / "mine.yaml")).run_dir == "runs/mine"


def test_a_run_folder_stands_for_its_config(run):
    assert load_config(str(run)) == load_config(str(run / "config.yaml"))


def test_a_config_of_the_users_own_in_the_run_folder_is_kept(config_file, tmp_path):
    text = f"# my notes\nbase: {config_file}\ntrain: {{steps: 1}}\n"
    (tmp_path / "config.yaml").write_text(text)
    train(tmp_path / "config.yaml", tmp_path)
    assert (tmp_path / "config.as-given.yaml").read_text() == text


@pytest.mark.parametrize("name", ["metrics.jsonl", "tokenizer/tokenizer.json"])
def test_a_new_run_overwrites_no_file_of_the_users_own(verdict, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}\n")
    assert f"would overwrite {tmp_path / name.partition('/')[0]};" in verdict(tmp_path)


def test_no_whole_line_of_the_log_is_deleted(tmp_path):
    kept = '{"step": 1, "loss": 2}\n'
    moved = '{"step":2,"loss":1}\n{"step": 3, "loss": 1}\n'
    (tmp_path / "metrics.jsonl").write_text(kept + moved + '{"step": 4, "lo')
    supersede_after(tmp_path, 2)
    assert (tmp_path / "metrics.jsonl").read_text() == kept
    assert (tmp_path / "metrics.superseded.jsonl").read_text() == moved


def test_an_amendment_is_recorded_keeps_its_starting_point_and_then_holds(config_file, run, verdict, tmp_path):
    shutil.rmtree(run / "checkpoints/step-00000006")
    write_shards(counting_documents(120, seed=2), tmp_path / "other", BYTES)
    keys = ["optimizer.lr=0.01", f"data.train={tmp_path}/other", "checkpoint.every=1", "checkpoint.keep=1"]
    lines = train(config_file, run, *keys, "--amend")
    assert lines[-1]["lr"] == pytest.approx(0.001) and steps_saved(run) == [3, 6]
    first, second = history(run)
    assert first["config"]["optimizer"]["lr"] == 0.02 and len(second["amended"]) == 2
    assert verdict(run, *keys, "train.steps=9").startswith("resuming")
    assert "optimizer.lr was 0.01 and is now 0.02" in verdict(run, "train.steps=9")


def test_a_restart_inside_an_extension_changes_nothing(config_file, run, tmp_path):
    keys = ["train.steps=12", "optimizer.final_lr_share=0", "--amend"]
    unbroken = train(config_file, run, *keys)
    shutil.rmtree(run / "checkpoints/step-00000012")
    assert column(train(config_file, run, *keys), "lr", "loss") == column(unbroken, "lr", "loss")
    job = try_to_train(config_file, run, *keys, "train.steps=14")
    assert job.failed and "the rate has come down to 0" in job.output


def test_a_run_of_version_1_goes_on_from_its_rate_and_keeps_its_finished_model(config_file, run, verdict):
    (run / "history.jsonl").unlink()
    for path in run.glob("checkpoints/*"):
        record = checkpoint_format.read_checkpoint(path).record.model_copy(update={"version": 1, "schedules": {}})
        (path / "checkpoint.json").write_bytes(record.to_bytes())
    assert "optimizer.lr was 0.02" in verdict(run, "optimizer.lr=0.01")
    lines = train(config_file, run, "train.steps=8", "checkpoint.keep=1")
    assert column(lines[5:], "lr") == pytest.approx([0.002] * 3) and steps_saved(run) == [6, 8]
    assert column(history(run), "action") == ["found", "resume"]


def test_other_starting_weights_are_refused_and_moved_ones_are_not(original, config_file, verdict, tmp_path):
    source = tmp_path / "source"
    main(["export", str(original), f"--out={source}"])
    run = tmp_path / "run"
    train(config_file, run, f"model.init_from={source}", "train.steps=1")
    moved = shutil.copytree(source, tmp_path / "moved")
    assert verdict(run, f"model.init_from={moved}").startswith("resuming")
    weights = load_file(source / "model.safetensors")
    weights["model.norm.weight"][-1] += 1
    save_file(weights, source / "model.safetensors")
    for keys in ([f"model.init_from={source}"], []):
        assert "did not start from the weights" in verdict(run, *keys, "--amend")
    shutil.rmtree(source)
    assert verdict(run, "train.steps=2", config=run / "config.yaml").startswith("resuming")


@pytest.mark.parametrize("steps", [14, 50], ids=["to the end", "past the limit"])
def test_a_streak_of_skipped_steps_fails_and_leaves_the_way_back(config_file, run, verdict, tmp_path, steps):
    shutil.rmtree(run / "checkpoints/step-00000006")
    keys = ["optimizer.lr=1e30", f"train.steps={steps}", "checkpoint.every=1", "checkpoint.keep=1"]
    job = try_to_train(config_file, run, *keys, "--amend", ranks=2)
    sound = run / "checkpoints/step-00000003"
    assert job.failed and "finished" not in job.output and f"checkpoint.branch_from={sound}" in job.output
    assert "before a streak" in (sound / "KEEP").read_text()
    if steps == 14:
        assert "may have diverged" in verdict(run, *keys)
        assert f"the last sound one, {sound}" in verdict(tmp_path / "other", f"checkpoint.branch_from={run}")
        with pytest.raises(UserError, match=f"the last sound one, {sound}"):
            find_model(str(run))
        assert find_model(str(run / "checkpoints/step-00000014")).checkpoint.record.step == 14
    branch = train(config_file, tmp_path / "branch", f"checkpoint.branch_from={sound}")
    assert column(branch, "skipped") == [0, 0, 0]


def test_the_checkpoint_before_the_step_that_ruined_the_weights_is_not_pruned(config_file, tmp_path):
    keys = ["checkpoint.every=1", "checkpoint.keep=1", "train.max_skipped_steps=2"]
    job = launch(1, _train_with_a_ruinous_step_3, ["train", str(config_file), f"run_dir={tmp_path}", *keys])
    assert job.failed and f"branch_from={tmp_path}/checkpoints/step-00000002" in job.output
    assert steps_saved(tmp_path)[0] == 2


def _train_with_a_ruinous_step_3(arguments):
    from longcarry.launch.trainer import step

    def rates(schedules, number, itself=step.learning_rates):
        return dict.fromkeys(schedules, 1e30) if number == 3 else itself(schedules, number)

    with mock.patch.object(step, "learning_rates", rates):
        main(arguments)


def test_a_checkpoint_that_is_being_read_outlasts_the_pruning(config_file, run):
    shutil.rmtree(run / "checkpoints/step-00000006")
    saved = find_model(str(run))
    train(config_file, run, "checkpoint.every=1", "checkpoint.keep=1")
    assert steps_saved(run) == [3, 6]
    assert all(torch.isfinite(weight).all() for weight in assemble(saved.model, saved.weight_of).parameters())
    del saved
    train(config_file, run, "checkpoint.keep=1", "train.steps=7")
    assert steps_saved(run) == [6, 7]


def test_a_reader_takes_another_checkpoint_when_its_choice_has_just_been_pruned(run):
    def list_and_be_overtaken(folder, itself=checkpoint_format.by_step):
        paths = itself(folder)
        if 6 in paths:
            paths[6].rename(folder / "step-00000009")
        return paths

    with mock.patch.object(checkpoint_format, "by_step", list_and_be_overtaken):
        assert find_model(str(run)).checkpoint.path.name == "step-00000009"
    (run / "checkpoints/step-00000009/checkpoint.json").unlink()
    with pytest.raises(UserError, match="damaged or missing"):
        find_model(str(run))
