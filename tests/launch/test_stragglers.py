"""A slow rank is named, once, and noise names nobody."""

from unittest import mock

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from longcarry.launch.monitoring.stragglers import SLOW_STEPS_TO_NAME, Stragglers
from tests.launch.ranks import column, launch, metrics


def lines_by_step(work):
    stragglers = Stragglers([f"node{rank // 8}" for rank in range(work.shape[1])])
    said = {step: stragglers.watch(own.tolist(), own.max()) for step, own in enumerate(work, 1)}
    return {step: lines for step, lines in said.items() if lines}


def test_noise_and_pauses_name_nobody():
    random = np.random.default_rng(0)
    work = random.normal(1, 0.05, (1000, 64)) + 10 * (random.random((1000, 64)) < 0.01)
    work[100:110, 3] = 2
    assert lines_by_step(work) == {}


def test_a_slow_rank_is_named_once_and_so_is_its_recovery():
    work = np.ones((200, 16))
    work[50:150, 9] = 1.25
    assert lines_by_step(work) == {
        68: ["slow: rank 9 (node1), with up to 1.25 s of work a step where the median rank has 1 s"],
        168: ["no longer slow: rank 9 (node1)"],
    }


def _train_with_slow_passes_on_rank_1(arguments):
    from longcarry.launch.cli import main
    from longcarry.launch.monitoring import pass_timer
    from longcarry.launch.trainer import loop, passes

    clock = mock.Mock()
    clock.perf_counter.return_value = 0

    def take_passes(engine, *rest):
        clock.perf_counter.return_value += 2000 if engine.ranks.rank == 1 else 1000
        return passes.take_passes(engine, *rest)

    with (
        mock.patch.object(pass_timer, "time", clock),
        mock.patch.object(loop, "fastest_passes", lambda *_: take_passes),
    ):
        main(["train", *map(str, arguments)])


def test_a_run_names_its_slow_rank_in_the_log_and_in_tensorboard(config_file, tmp_path):
    options = [f"run_dir={tmp_path}", "train.steps=20", "eval.every=99", "checkpoint.every=99"]
    job = launch(2, _train_with_slow_passes_on_rank_1, [config_file, *options], SLURMD_NODENAME="gpu-17")
    assert not job.failed and job.output.count("slow: rank 1 (gpu-17)") == 1, job.output
    assert column(metrics(tmp_path), "slowest_rank") == [1] * 20
    (note,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("slow_ranks/text_summary")
    assert note.step == SLOW_STEPS_TO_NAME and b"rank 1 (gpu-17)" in note.tensor_proto.string_val[0]
