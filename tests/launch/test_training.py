"""Whole runs of `longcarry train`."""

import gzip
import json
import math
import shutil
from unittest import mock

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from longcarry.configs.load import load_config
from longcarry.data.shards.manifest import Manifest
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from tests.launch.ranks import column, launch, metrics, on_ranks, train, try_to_train
from tests.runs import counting_documents


@pytest.fixture(scope="module")
def finished(config_file, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("finished")
    options = ["log.peak_tflops=0.1", "checkpoint.every=2", "checkpoint.keep=2", "train.profile=[2]"]
    job = try_to_train(config_file, run_dir, *options, ranks=2)
    assert not job.failed, job.output
    return run_dir, job.output


def test_fresh_random_tokens_never_beat_their_entropy(config_file, tmp_path):
    """No token repeats in the run, so only a look at the future could. The same model learns tokens that it can."""
    documents = np.random.default_rng(0).integers(4, size=(12, 8000))
    write_shards(documents, tmp_path / "random", BYTES)
    write_shards(np.repeat(documents[:, ::2], 2, 1), tmp_path / "doubled", BYTES)
    options = ["data.lanes=6", "train.micro_batch=6", "data.chunk=64", "data.chunks_per_step=1", "train.steps=120"]
    options += ["data.validation=null", "checkpoint.every=999"]
    random, doubled = (
        np.array(
            column(train(config_file, tmp_path / f"{name}.run", f"data.train={tmp_path / name}", *options), "loss")
        )
        for name in ("random", "doubled")
    )
    print(f"entropy {math.log(4):.4f}, best 10 steps {random.reshape(-1, 10).mean(1).min():.4f}")
    assert math.log(4) - 0.002 < random.reshape(-1, 10).mean(1).min() < math.log(4) + 0.02
    assert doubled[-10:].mean() < math.log(4) - 0.2


def _train_counting_launches(arguments):
    from triton.runtime.interpreter import InterpretedFunction

    from longcarry.launch.cli import main
    from longcarry.launch.trainer import loop

    loop_itself = loop.Trainer.train_until
    launched = set()

    def watched(*given):
        with mock.patch.object(InterpretedFunction, "run", autospec=True, side_effect=InterpretedFunction.run) as run:
            stop = loop_itself(*given)
        launched.update(call.args[0].fn.__name__ for call in run.call_args_list)
        return stop

    with mock.patch.object(loop.Trainer, "train_until", watched):
        main(["train", *arguments])
    return launched


@pytest.mark.thorough
def test_the_trainer_steps_through_the_triton_kernels_as_through_the_portable_ones(config_file, tmp_path):
    options = ["data.lanes=2", "data.chunks_per_step=1", "train.steps=3", "data.validation=null", "train.zero=2"]
    job = launch(
        2, _train_counting_launches, [str(config_file), f"run_dir={tmp_path}", "train.kernels=triton", *options]
    )
    assert not job.failed, job.output
    assert "kernels: Triton, checked" in job.output and len(job.results[0]) == 14
    portable = train(config_file, tmp_path / "portable", *options)
    assert column(metrics(tmp_path), "loss", "grad_norm") == pytest.approx(column(portable, "loss", "grad_norm"), 1e-5)


def test_on_a_cpu_a_long_window_takes_the_numba_kernel_and_steps_as_the_portable_one(config_file, tmp_path):
    options = ["model.window=256", "data.chunk=100", "train.steps=3", "train.carry=exact"]
    job = try_to_train(config_file, tmp_path, *options)
    assert not job.failed and "kernels: Numba, checked" in job.output, job.output
    portable = train(config_file, tmp_path / "portable", *options, "train.kernels=portable")
    curves = "loss", "grad_norm", "val_loss"
    assert column(metrics(tmp_path), *curves) == pytest.approx(column(portable, *curves), 1e-5)


def _choose_among_kernels_that_are_wrong_on_rank_1(ranks, config):
    from longcarry.configs.errors import UserError
    from longcarry.kernels.backends import PORTABLE
    from longcarry.launch.runtime import kernel_choice

    def depth(*arguments):
        return PORTABLE.depth_attention(*arguments) * (1 + ranks.rank)

    def scan(*arguments):
        return PORTABLE.gated_scan(*arguments)

    suspects = PORTABLE._replace(depth_attention=depth, gated_scan=scan)
    with (
        mock.patch.object(kernel_choice, "triton_kernels", return_value=suspects),
        mock.patch.object(kernel_choice, "fastest", return_value="triton"),
    ):
        try:
            return kernel_choice.choose_execution(config, ranks).kernels == PORTABLE._replace(gated_scan=scan)
        except UserError as error:
            return str(error)


def test_a_kernel_that_is_wrong_on_one_rank_is_used_on_none(config_file):
    assert on_ranks(2, _choose_among_kernels_that_are_wrong_on_rank_1, load_config(str(config_file))) == [True, True]


def test_a_wrong_kernel_stops_a_run_that_asked_for_it_by_name(config_file):
    config = load_config(str(config_file), ["train.kernels=triton"])
    for message in on_ranks(2, _choose_among_kernels_that_are_wrong_on_rank_1, config):
        assert "depth_attention: on rank 1" in message and "train.kernels=null" in message


def test_metrics_and_tensorboard_hold_every_measurement_once_a_step(finished, config_file):
    lines = metrics(finished[0])
    board = EventAccumulator(str(finished[0] / "tensorboard")).Reload()
    names = ["loss", "grad_norm", "lr", "tokens", "skipped", "attended_keys", "val_loss", "val_tokens"]
    names += ["val_perplexity", "val_bits_per_byte", "val_memory_gain", "val_share_past_window", "dealing"]
    tags = {name: f"train/{name}" for name in names}
    tags |= {name: f"speed/{name}" for name in ("tokens_per_s", "mfu", "peak_memory_gib", "data_wait_s")}
    tags |= {name: f"speed/{name}" for name in ("median_work_s", "slowest_work_s", "slowest_rank")}
    tags |= {f"data/{name}/main": f"data_{name}/main" for name in ("tokens", "epochs")}
    for name in ("h_norm", "c_norm", "gate", "half_life", "surprise", "read_out"):
        tags |= {f"dsrn/{name}/{layer}": f"dsrn_{name}/layer_0{layer}" for layer in (0, 1)}
    for name, layer in (("linear_blend", 0), ("linear_blend", 1), ("depth_blend", 1)):
        tags[f"moda/{name}/{layer}"] = f"moda_{name}/layer_0{layer}"
    assert set(lines[-1]) == {"step", *tags} and set(board.Tags()["scalars"]) == set(tags.values())
    for name, tag in tags.items():
        points = board.Scalars(tag)
        assert [point.step for point in points] == ([3, 6] if name.startswith("val") else [1, 2, 3, 4, 5, 6])
        assert [point.value for point in points] == pytest.approx(column(lines, name))
        assert name == "slowest_rank" or (points[-1].value > 0) == (name != "skipped")
    assert column(lines, "tokens") == [160 * step for step in column(lines, "step")]
    assert lines[-1]["val_tokens"] == Manifest.read(config_file.parent / "validation").tokens
    assert lines[-1]["val_loss"] < lines[2]["val_loss"]


def test_the_chosen_step_is_profiled(finished):
    (trace,) = finished[0].glob("profile-*")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert trace.name == "profile-step-00000002.json.gz"
    assert sum(event["name"] == "longcarry::window_attention_backward" for event in events) == 4  # layers × chunks


def test_the_log_is_short_and_plain(finished):
    lines = finished[1].splitlines()
    assert "parameters: backbone 11,440, DSRN 3,402, MoDA 532; 15,374 in all" in lines
    assert {line.split()[0] for line in lines} <= {
        *("kernels:", "parameters:", "ranks:", "data:", "main:", "starting", "step", "finished;")
    }
    assert "tokens/s" in lines[-2] and "left" in lines[-2] and "held-out loss" in lines[-2]


def test_only_the_newest_checkpoints_are_kept(finished):
    assert sorted(path.name for path in (finished[0] / "checkpoints").iterdir()) == ["step-00000004", "step-00000006"]


def test_a_finished_run_is_left_alone_and_can_be_extended_from_its_own_config(finished, tmp_path):
    run_dir = shutil.copytree(finished[0], tmp_path / "run")
    assert train(run_dir / "config.yaml", run_dir) == metrics(finished[0])
    extended = train(run_dir / "config.yaml", run_dir, "train.steps=7")
    assert extended[:-1] == metrics(finished[0]) and extended[-1]["step"] == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.window=9", "model.window was 8 and is now 9"),
        ("data.lanes=4", "data.lanes was 5 and is now 4"),
        ("checkpoint.branch_from={other}", "checkpoint.branch_from was null and is now {other}"),
        ("optimizer.lr=0.01", "optimizer.lr was 0.02 and is now 0.01"),
        ("seed=1", "seed was 0 and is now 1"),
        ("optimizer.name=muon", "optimizer.name was adamw and is now muon"),
        ("data.train={other}", "holds other tokens"),
        ("data.train={other}/nowhere", "data.train: {other}/nowhere is not a folder of shards"),
        ("model.vocab_size=256", "use 257 or more"),
        ("model.eos_token_id=0", "set model.eos_token_id=256"),
        ("train.kernels=triton train.precision=bf16 --amend", "train.kernels=portable runs anywhere"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_and_nothing_is_lost(finished, config_file, tmp_path, change, message):
    run_dir = shutil.copytree(finished[0], tmp_path / "run")
    other = tmp_path / "other"
    write_shards(counting_documents(120, seed=2), other, BYTES)
    job = try_to_train(config_file, run_dir, "train.steps=9", *change.format(other=other).split())
    assert job.failed and message.format(other=other) in job.output and "Traceback" not in job.output
    assert all((run_dir / f).read_bytes() == (finished[0] / f).read_bytes() for f in ("config.yaml", "metrics.jsonl"))


def test_a_diverged_run_stops_and_leaves_valid_json(config_file, tmp_path):
    job = try_to_train(config_file, tmp_path, "optimizer.lr=1e30", "train.max_skipped_steps=1", "train.steps=50")
    assert job.failed and "SKIPPED" in job.output and "the last 2 steps were all skipped" in job.output
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line, parse_constant=pytest.fail)["grad_norm"] for line in lines[-2:]] == [None, None]
