"""The real launchers, and installations outside the checkout."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest

from longcarry.launch.runtime.environment import prepare_environment
from tests.launch.ranks import HANG_SECONDS, column, launch, metrics, reserved_port, train, wait_until
from tests.support import ON_GPU, ROOT

BIN = Path(sys.executable).parent
TRAIN = ROOT / "launch/train.py"


def run(*command, cwd=None, **environment):
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"} | environment
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def losses(config_file, tmp_path_factory):
    return column(train(config_file, tmp_path_factory.mktemp("run"), "train.steps=2"), "loss")


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        (["python", TRAIN], 1),
        (["deepspeed", "--num_accelerators=2", "--master_port={port}", TRAIN], 2),
        (["deepspeed", "--num_accelerators=1", "--master_port={port}", "--module", "longcarry.launch.train"], 1),
        (["torchrun", "--nproc-per-node=2", "--master-port={port}", TRAIN], 2),
    ],
    ids=["python", "deepspeed", "deepspeed --module", "torchrun"],
)
def test_one_entry_point_serves_every_launcher(config_file, tmp_path, losses, launcher, ranks):
    options = [str(option).format(port=reserved_port()) for option in launcher[1:]]
    output = run(BIN / launcher[0], *options, config_file, "run_dir=a run", "train.steps=2", cwd=tmp_path)
    assert f"ranks: {ranks} on cpu" in output
    assert column(metrics(tmp_path / "a run"), "loss") == pytest.approx(losses, rel=1e-5)


def test_torchrun_restarts_after_a_rank_is_killed_and_gives_the_unbroken_runs_losses(config_file, tmp_path):
    launcher = [BIN / "torchrun", "--nproc-per-node=2", "--max-restarts=1", f"--master-port={reserved_port()}"]
    options = ["train.steps=12", "eval.every=99"]
    command = [*launcher, TRAIN, config_file, "run_dir=run", *options]
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    with psutil.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as agent:
        wait_until(lambda: any(tmp_path.glob("run/checkpoints/step-*")), HANG_SECONDS, "a checkpoint")
        agent.children()[-1].send_signal(signal.SIGKILL)
        output = agent.communicate(timeout=HANG_SECONDS)[0]
    assert agent.returncode == 0 and "resuming from" in output, output
    unbroken = train(config_file, tmp_path / "unbroken", *options, ranks=2)
    assert column(metrics(tmp_path / "run"), "step", "loss") == column(unbroken, "step", "loss")


@pytest.mark.skipif(ON_GPU, reason="this machine has one")
def test_doctor_runs_under_deepspeed_on_a_machine_without_gpus(tmp_path):
    launcher = [BIN / "deepspeed", "--num_accelerators=2", f"--master_port={reserved_port()}"]
    environment = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    command = [*launcher, ROOT / "launch/doctor.py", "tiny"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 on 1 node" in result.stdout and "all-reduce within the node" in result.stdout


def test_mistakes_are_refused_before_torch_is_imported(config_file):
    script = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
        "from longcarry.launch.cli import main; main()"
    )
    mistakes = {"data.lane=1": "did you mean data.lanes?", "train.context_parallel=3": "must divide the 2 ranks"}
    for override, message in mistakes.items():
        command = [sys.executable, "-c", script, "train", config_file, override]
        result = subprocess.run(
            command, env=os.environ | {"RANK": "0", "WORLD_SIZE": "2"}, capture_output=True, text=True
        )
        assert (result.returncode, result.stdout) == (1, "False\n") and message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"), [("--help", 0, "usage"), ("train", 2, ""), ("train x", 1, "")]
)
def test_an_abort_while_python_is_taken_down_changes_no_exit_status(arguments, status, words):
    script = (
        "import os\nclass Late:\n  def __del__(self, abort=os.abort): abort()\nlate = Late()\n"
        "from longcarry.launch.cli import script; script()"
    )
    result = subprocess.run([sys.executable, "-c", script, *arguments.split()], capture_output=True, text=True)
    assert result.returncode == status and words in result.stdout and bool(result.stderr) == bool(status)


def test_compiled_kernels_are_cached_on_the_node_and_not_at_home(tmp_path):
    with (
        mock.patch.dict(os.environ, {"HOME": "/shared/home"}, clear=True),
        mock.patch("tempfile.tempdir", str(tmp_path)),
    ):
        assert prepare_environment() == (0, 1)
        caches = [Path(os.environ[name]) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")]
    assert all(cache.is_relative_to(tmp_path) and cache.parent.stat().st_mode & 0o077 == 0 for cache in caches)


def _device_chosen(visible):
    from longcarry.launch.engine import process_group

    gpus = mock.Mock(wraps=process_group.get_accelerator())
    gpus.device_name.return_value = "cuda"
    gpus.device_count.return_value = visible
    gpus.set_device.return_value = None
    watchdog = mock.Mock(collectives_timeout=timedelta(minutes=3), meetings=0)
    with mock.patch.object(process_group, "get_accelerator", return_value=gpus), process_group.join(watchdog):
        return gpus.set_device.call_args.args[0], int(os.environ["LOCAL_RANK"])


@pytest.mark.parametrize(("visible", "devices"), [(1, [0, 0]), (2, [0, 1])])
def test_a_task_that_sees_only_its_own_gpu_takes_device_0(visible, devices):
    assert launch(2, _device_chosen, visible).results == [(device, device) for device in devices]


def _train_with_no_network(arguments):
    from longcarry.launch.cli import main

    with mock.patch("huggingface_hub.hf_hub_download", side_effect=OSError("offline")) as download:
        main(["train", *arguments])
    return download.call_count


def test_training_needs_nothing_from_the_hub(config_file, tmp_path):
    shards = shutil.copytree(config_file.parent / "train", tmp_path / "shards")
    manifest = shards / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"name": "bytes"', '"name": "Qwen/Qwen2-0.5B"'))
    options = [f"run_dir={tmp_path}", f"data.train={shards}", "data.tokenizer=Qwen/Qwen2-0.5B", "train.steps=1"]
    assert launch(1, _train_with_no_network, [str(config_file), *options]).results == [0]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_tiny_trains(tmp_path, source):
    copy = tmp_path / "copy"
    venv = tmp_path / "venv"
    elsewhere = tmp_path / "elsewhere"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
        assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(package).namelist()} == {"longcarry"}
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "copy"]):
            run("git", *command, cwd=copy)
        package = f"git+{copy.as_uri()}"
    # The dependencies come from this environment. Its own .pth files, which lead to the checkout, are not read.
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (next(venv.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run(venv / "bin/python", *pip[1:], "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package)
    shutil.rmtree(copy)
    elsewhere.mkdir()
    assert str(venv) in run(venv / "bin/python", "-c", "from longcarry.model import decoder; print(decoder)")
    run(venv / "bin/longcarry", "train", "tiny", "train.steps=2", "eval.tokens=1", cwd=elsewhere)
    assert 4 < metrics(elsewhere / "runs/tiny")[-1]["val_loss"] < 6
