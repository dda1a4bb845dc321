"""Crashes, signals, hangs and damage."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from tests.launch.fault_campaign import FAULTS, campaign
from tests.launch.ranks import (
    HANG_SECONDS,
    Running,
    board_points,
    column,
    launch,
    metrics,
    reserved_port,
    start_training,
    steps_logged,
    train,
    try_to_train,
    wait_until,
)
from tests.support import ROOT

ENDLESS = ["train.steps=100000", "checkpoint.every=100000", "eval.every=100000"]


def saved(run_dir):
    return sorted(path.name for path in (run_dir / "checkpoints").iterdir())


def after_a_step(run_dir):
    wait_until(lambda: steps_logged(run_dir), HANG_SECONDS, "a step")


@pytest.fixture(scope="module")
def original(config_file, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("original")
    train(config_file, run_dir)
    return run_dir


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_a_short_fault_campaign(tmp_path):
    (tmp_path / "disk").mkdir()
    assert set(campaign(len(FAULTS), 0, tmp_path, tmp_path / "disk", steps=40)) == set(FAULTS)


@pytest.mark.parametrize("file", ["checkpoint.json", "weights/norm.weight.safetensors", "lanes/000004.safetensors"])
def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(config_file, original, copy, file):
    path = copy / "checkpoints/step-00000006" / file
    data = path.read_bytes()
    path.write_bytes(data.replace(b'"backbone": 6', b'"backbone": 7') if "json" in file else data[:-1] + b"!")
    job = try_to_train(config_file, copy, ranks=2)
    assert f"{path} is damaged" in job.output and "resuming from" in job.output and not job.failed
    assert saved(copy) == ["damaged-step-00000006", "step-00000003", "step-00000006"]
    taken_again = (original / "metrics.jsonl").read_text().splitlines()[3:]
    assert (copy / "metrics.superseded.jsonl").read_text().splitlines() == taken_again
    assert column(metrics(copy), "step", "loss") == pytest.approx(column(metrics(original), "step", "loss"), rel=1e-5)
    assert [step for step, _ in board_points(copy)] == [1, 2, 3, 4, 5, 6]


def test_with_every_checkpoint_damaged_the_run_does_not_start_again(config_file, original, copy):
    for file in copy.glob("checkpoints/*/optimizer/norm.weight.safetensors"):
        file.unlink()
    job = try_to_train(config_file, copy)
    assert job.failed and "no checkpoint in" in job.output
    assert saved(copy) == saved(original) and metrics(copy) == metrics(original)


def test_checkpoints_by_minutes_and_milestones(config_file, tmp_path):
    options = ["checkpoint.every=99", "checkpoint.minutes=1e-9", "checkpoint.keep=2", "checkpoint.milestones=3"]
    train(config_file, tmp_path, "train.steps=8", *options)
    assert saved(tmp_path) == [f"step-0000000{step}" for step in (3, 6, 7, 8)]
    job = try_to_train(config_file, tmp_path, "train.steps=9", "checkpoint.keep=1")
    assert "checkpoint.milestones was 3 and is now null" in job.output
    assert saved(tmp_path) == [f"step-0000000{step}" for step in (3, 6, 8, 9)]


def _train_into_a_closed_pipe(arguments):
    from longcarry.launch.cli import main

    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    main(arguments)


def test_a_closed_pipe_ends_no_run(config_file, tmp_path):
    assert not launch(1, _train_into_a_closed_pipe, ["train", str(config_file), f"run_dir={tmp_path}"]).failed
    assert saved(tmp_path)[-1] == "step-00000006"


def _train_on_a_disk_that_waits_for_step_5(config_file, run_dir):
    from longcarry.launch.checkpoint import saver
    from longcarry.launch.cli import main

    def write(*arguments, itself=saver.write_durably):
        wait_until(lambda: steps_logged(run_dir) >= 5, HANG_SECONDS, "training to go on")
        itself(*arguments)

    with mock.patch.object(saver, "write_durably", write):
        main(["train", str(config_file), f"run_dir={run_dir}"])


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(config_file, original, tmp_path):
    assert not launch(1, _train_on_a_disk_that_waits_for_step_5, config_file, tmp_path).failed
    record = "checkpoints/step-00000003/checkpoint.json"
    assert (tmp_path / record).read_bytes() == (original / record).read_bytes()


def _train_without_unpickling_files(arguments):
    from longcarry.launch.cli import main

    found = set()
    sys.addaudithook(lambda event, what: found.add(what) if event == "pickle.find_class" else None)
    with mock.patch("torch.load", side_effect=AssertionError), mock.patch("pickle.load", side_effect=AssertionError):
        main(arguments)
    return {module for module, _ in found}


def test_no_checkpoint_file_is_unpickled(config_file, copy):
    job = launch(1, _train_without_unpickling_files, ["train", str(config_file), f"run_dir={copy}", "train.steps=7"])
    assert not job.failed and not any("torch" in module or "numpy" in module for module in job.results[0])
    assert {file.suffix for file in copy.glob("checkpoints/*/**/*.*")} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    ("how", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGHUP", 129), ("SIGUSR1", 0), ("STOP", 0)]
)
def test_a_request_to_one_rank_saves_once_and_stops_all(config_file, tmp_path, how, status):
    job = start_training(config_file, tmp_path, *ENDLESS, ranks=2)
    after_a_step(tmp_path)
    if how == "STOP":
        second = try_to_train(config_file, tmp_path, *ENDLESS)
        assert second.failed and "another job is training in" in second.output
        (tmp_path / "STOP").touch()
    else:
        os.kill(job.ranks[1].pid, getattr(signal, how))
    wait_until(lambda: all(rank.exitcode is not None for rank in job.ranks), HANG_SECONDS, "both ranks")
    assert job.end().statuses == [status] * 2 and "the same command resumes" in job.end().output
    assert saved(tmp_path) == [f"step-{steps_logged(tmp_path):08d}"] and not (tmp_path / "STOP").exists()


def test_killing_the_outer_deepspeed_gives_one_checkpoint_and_no_orphans(config_file, tmp_path):
    launcher = [Path(sys.executable).with_name("deepspeed"), "--num_accelerators=2", f"--master_port={reserved_port()}"]
    command = [*launcher, ROOT / "launch/train.py", config_file, f"run_dir={tmp_path}", *ENDLESS]
    with psutil.Popen(command, env=os.environ | {"DS_ACCELERATOR": "cpu"}, stdout=subprocess.PIPE, text=True) as outer:
        after_a_step(tmp_path)
        family = outer.children(recursive=True)
        outer.terminate()
        output = outer.communicate(timeout=HANG_SECONDS)[0]  # the pipe closes when the last of the family has gone
    assert len(family) >= 3 and "stopped on SIGTERM" in output
    assert saved(tmp_path) == [f"step-{steps_logged(tmp_path):08d}"]


def test_a_dropped_terminal_gives_a_checkpoint_and_under_nohup_ends_nothing(config_file, tmp_path):
    def start(name, hangup):
        terminal, device = os.openpty()
        command = [Path(sys.executable).with_name("longcarry"), "train", config_file, f"run_dir={tmp_path / name}"]
        streams = {"stdin": device, "stdout": device, "stderr": device}
        job = subprocess.Popen(["setsid", "--ctty", "env", hangup, *command, *ENDLESS], **streams)
        os.close(device)
        return job, terminal

    dropped, first_terminal = start("dropped", "--default-signal=HUP")
    detached, second_terminal = start("detached", "--ignore-signal=HUP")
    try:
        after_a_step(tmp_path / "dropped")
        os.close(first_terminal)
        after_a_step(tmp_path / "detached")
        os.close(second_terminal)
        assert dropped.wait(HANG_SECONDS) == 129
        assert saved(tmp_path / "dropped") == [f"step-{steps_logged(tmp_path / 'dropped'):08d}"]
        later = steps_logged(tmp_path / "detached") + 20
        wait_until(lambda: steps_logged(tmp_path / "detached") > later, HANG_SECONDS, "more steps under nohup")
    finally:
        dropped.kill()
        detached.kill()


def test_under_deepspeed_a_dead_rank_ends_one_that_is_stuck():
    script = (
        "import time; from longcarry.launch.runtime import watchdog; watchdog.SECONDS_AFTER_A_SIBLINGS_DEATH = 1\n"
        f"with watchdog.Watchdog(0, 30).guard(): print(flush=True); time.sleep({HANG_SECONDS})"
    )
    # It starts two ranks, kills the first when it reads a line, and ends with the status of the second.
    commands = 'sleep infinity & "$1" -c "$2" & read; kill %1; wait %2'
    launcher = ["bash", "-c", commands, "deepspeed", sys.executable, script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(launcher, env=os.environ | {"CROSS_RANK": "0"}, **pipes) as job:
        job.stdout.readline()
        job.communicate(b"\n")
    assert job.returncode == 1


def _hang():
    print("rank 1 hangs", flush=True)
    threading.Event().wait()


def _raise():
    raise ZeroDivisionError


def _train_until_rank_1(fault, arguments):
    """Rank 1 calls `fault` in step 5. The watchdog starts only then, so a slow start is never taken for a hang."""
    from longcarry.launch.checkpoint import saver
    from longcarry.launch.cli import main
    from longcarry.launch.runtime.watchdog import Watchdog
    from longcarry.launch.trainer import loop

    os.environ.update(LONGCARRY_REPORTS="1", SLURM_PROCID=os.environ["RANK"])
    in_step_5 = threading.Event()

    def take_step(engine, layout, batch, schedules, train_state, passes, itself=loop.take_step):
        if train_state.step == 4:
            in_step_5.set()
            if engine.ranks.rank == 1:
                fault()
        return itself(engine, layout, batch, schedules, train_state, passes)

    def watch(watchdog, itself=Watchdog._watch):
        in_step_5.wait()
        itself(watchdog)

    with (
        mock.patch.object(loop, "take_step", take_step),
        mock.patch.object(Watchdog, "_watch", watch),
        mock.patch.object(saver, "SECONDS_TO_FINISH_AFTER_A_CRASH", HANG_SECONDS),
    ):
        main(["train", *map(str, arguments)])


def test_an_exception_on_rank_1_ends_the_job_with_its_traceback_and_the_pending_checkpoint(config_file, tmp_path):
    job = Running(2, _train_until_rank_1, _raise, [config_file, f"run_dir={tmp_path}"])
    wait_until(
        lambda: all(rank.exitcode for rank in job.ranks), HANG_SECONDS, "both ranks to end, with no launcher's help"
    )
    assert "ZeroDivisionError" in job.end().output and saved(tmp_path) == ["step-00000003"]
    assert "report: crashed 1" in job.end().output and "report: cut-off 0" in job.end().output


def test_a_hang_ends_the_job_with_every_ranks_stack(config_file, tmp_path):
    options = ["train.hang_minutes=0.05", "checkpoint.every=99"]  # writing a checkpoint would count as progress
    job = launch(2, _train_until_rank_1, _hang, [config_file, f"run_dir={tmp_path}", *options])
    stacks = {part[0]: part for part in job.output.split("longcarry: rank ")[1:]}
    assert job.failed and "all_reduce" in stacks["0"] and "in _hang" in stacks["1"]
    positions = dict(re.findall(r"report: stuck (\d) \S+ (\d+)", job.output))
    assert int(positions["0"]) == int(positions["1"]) + 1


def test_a_second_ctrl_c_quits_at_once_even_inside_a_collective(config_file, tmp_path):
    job = Running(2, _train_until_rank_1, _hang, [config_file, f"run_dir={tmp_path}"])
    wait_until(lambda: "rank 1 hangs" in job.output(), HANG_SECONDS, "the hang")
    os.kill(job.ranks[0].pid, signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in job.output(), HANG_SECONDS, "the notice")
    os.kill(job.ranks[0].pid, signal.SIGINT)
    assert job.end().statuses[0] == 130


def test_restarts_that_make_no_progress_are_bounded(config_file, copy):
    def restart(count, steps, lost):
        options = [f"train.steps={steps}", "train.max_restarts=2"]
        job = try_to_train(config_file, copy, *options, SLURM_JOB_ID="9", SLURM_RESTART_COUNT=str(count))
        if lost:
            shutil.rmtree(copy / f"checkpoints/step-{steps:08d}")
        return job

    assert not restart(10, 7, lost=True).failed and not restart(12, 7, lost=False).failed
    assert not restart(13, 8, lost=True).failed
    assert "restarted 3 times without getting past step 7" in restart(16, 8, lost=False).output


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_a_loss_spike_is_skipped_and_leaves_no_trace(config_file, tmp_path, zero):
    """One lane reads one document, in which step 31 alone is noise."""
    tokens = np.arange(16 * 34) % 4
    tokens[30 * 16 + 1 : 31 * 16 - 1] = np.random.default_rng(0).integers(4, 256, 14)
    write_shards([tokens], tmp_path / "data", BYTES)
    options = [f"data.train={tmp_path}/data", "data.validation=null", "data.lanes=1", "data.chunks_per_step=1"]
    options += ["train.steps=32", "train.skip_spikes=2", "checkpoint.every=1", f"train.zero={zero}"]
    lines = train(config_file, tmp_path / "run", *options)
    assert [line["step"] for line in lines if line["skipped"]] == [31]
    before, after = (tmp_path / f"run/checkpoints/step-000000{step}" for step in (30, 31))
    files = [file.relative_to(before) for file in before.glob("[wo]*/*")]
    assert files and all((before / file).read_bytes() == (after / file).read_bytes() for file in files)
    shutil.rmtree(after)
    shutil.rmtree(after.with_name("step-00000032"))
    assert column(train(config_file, tmp_path / "run", *options), "loss", "skipped") == column(lines, "loss", "skipped")
