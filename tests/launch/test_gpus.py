"""A job that was given GPUs never trains on the CPU. These ranks see no GPU, so CUDA really fails to start."""

import os
from unittest import mock

import pytest
import torch

from longcarry.launch.runtime import gpus
from tests.launch.ranks import Running
from tests.support import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="CUDA starts here")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """With no sign of a GPU. The function gives it NVIDIA's tool, for a driver of that version."""
    for name in [name for name in os.environ if name.startswith(("SLURM", "CUDA_VISIBLE", "DS_ACCELERATOR"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
    monkeypatch.setattr(gpus, "DRIVER_FILE", tmp_path / "version")

    def install(answer):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("driver", "cuda", "advice"),
    [
        ("535.183.01", "13.0", "Install torch==2.11.0+cu126"),
        ("570.86.15", "13.0", "Install torch==2.11.0+cu128"),
        ("580.65.06", None, "Install torch's default build"),
        ("470.256.02", "12.6", "Load a driver of release 580 or later"),
        ("580.65.06", "13.0", "That build suits that driver"),
    ],
)
def test_the_fault_names_the_node_the_driver_and_a_build_that_works(machine, monkeypatch, driver, cuda, advice):
    machine(driver)
    monkeypatch.setenv("SLURMD_NODENAME", "gpu-17")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with mock.patch.object(torch.cuda, "init", side_effect=RuntimeError("too old")):
        fault = gpus.cuda_fault()
    assert "on gpu-17: too old" in fault and driver in fault and advice in fault and "DS_ACCELERATOR=cpu" in fault


def test_a_half_upgraded_driver_is_seen_by_its_device_files(machine, tmp_path):
    machine("Failed to initialize NVML: Driver/library version mismatch")
    (tmp_path / "nvidia0").touch()
    (tmp_path / "version").write_text("550.54.15\n")
    assert "550.54.15" in gpus.cuda_fault()


def test_a_slurm_job_that_is_kept_from_its_nodes_gpus_takes_the_cpu(machine, tmp_path, monkeypatch):
    machine("No devices were found")
    (tmp_path / "nvidia0").touch()
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert gpus.cuda_fault() is None


@pytest.mark.parametrize(
    ("has_gpus", "environment", "stops"),
    [
        (False, {}, False),
        (False, {"CUDA_VISIBLE_DEVICES": "0,1"}, False),  # as `deepspeed --num_accelerators 2` sets it
        (False, {"DS_ACCELERATOR": "cuda"}, True),
        (False, {"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "8"}, True),
        (False, {"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "8", "DS_ACCELERATOR": "cpu"}, False),
        (True, {}, True),
        (True, {"CUDA_VISIBLE_DEVICES": "0,1"}, True),
        (True, {"CUDA_VISIBLE_DEVICES": ""}, False),
        (True, {"DS_ACCELERATOR": "cpu"}, False),
        (True, {"SLURM_JOB_ID": "1"}, True),  # a site that hands out whole nodes
    ],
)
def test_only_a_job_that_was_given_gpus_stops(machine, has_gpus, environment, stops):
    if has_gpus:
        machine("535.183.01")
    with mock.patch.dict(os.environ, environment):
        assert bool(gpus.cuda_fault()) == stops


def command_with_gpus_on_the_last_rank(arguments):
    from longcarry.launch.cli import main

    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        del os.environ["DS_ACCELERATOR"]
        os.environ.update(SLURM_JOB_ID="1", SLURM_GPUS_ON_NODE="8", SLURMD_NODENAME="gpu-17")
    with pytest.raises(SystemExit) as stopped:
        main(arguments)
    return stopped.value.code


def test_one_node_without_cuda_stops_every_rank_before_anything_is_written(config_file, tmp_path):
    job = Running(2, command_with_gpus_on_the_last_rank, ["train", str(config_file), f"run_dir={tmp_path}/run"]).end()
    assert not job.failed, job.output
    assert all("CUDA does not start on gpu-17" in message for message in job.results)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "command", [["eval", "model", "--data=shards"], ["generate", "model", "--prompt=a"], ["doctor"]]
)
def test_the_other_commands_stop_too(command):
    (message,) = Running(1, command_with_gpus_on_the_last_rank, command).end().results
    assert "CUDA does not start on gpu-17" in message
