"""The training half of `make gpu-check`, on a CPU and with the tests' own ranks."""

from unittest import mock

import pytest

from tests import gpu_check
from tests.launch.ranks import launch


def train_with_a_wrong_gradient_under_zero_3(arguments):
    import torch

    from longcarry.launch.cli import main
    from longcarry.launch.trainer import job
    from longcarry.model.memory import Injector

    def wrong(injector, x, *rest, right=Injector.compute):
        return right(injector, x.detach() + 1.5 * (x - x.detach()), *rest)

    if "train.zero=3" in arguments:
        mock.patch.object(Injector, "compute", wrong).start()
    with mock.patch.object(job, "prove"), torch.compiler.set_stance("force_eager"):
        main(["train", *arguments])


def run_on_a_test_rank(command, log, deadline):
    job = launch(1, train_with_a_wrong_gradient_under_zero_3, [*command[3:], "data.validation=null"])
    return job.failed, job.output


def test_a_layout_with_the_right_loss_and_a_wrong_gradient_fails(config_file, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "run", run_on_a_test_rank)
    monkeypatch.setattr(gpu_check, "SHORT_RUN", ["train.precision=bf16", "optimizer.name=muon"])
    rows = {name: (good, detail) for name, good, detail in gpu_check.run_training(str(config_file), tmp_path, None)}
    assert rows["ZeRO-1, compiled"][0], rows
    good, detail = rows["ZeRO-3, compiled"]
    assert not good and float(detail.split()[2].rstrip(",")) == pytest.approx(0, abs=0.01)
