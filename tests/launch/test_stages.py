"""A first stage with the backbone frozen. test_layouts.py holds it to one plain process."""

import shutil

import pytest
import torch

from longcarry.configs.load import load_config
from longcarry.launch.monitoring.memory_health import memory_health
from longcarry.launch.optim.schedule import learning_rates, schedules_of
from longcarry.model.claims import claims_of
from longcarry.model.weights import initial_weight
from tests.launch.plain import saved_tensors
from tests.launch.ranks import column, metrics, train, try_to_train


@pytest.mark.parametrize(("zero", "optimizer"), [(1, "muon"), (3, "adamw")])
def test_in_bf16_the_backbone_keeps_every_bit_and_a_restart_on_either_side_is_exact(
    config_file, tmp_path, zero, optimizer
):
    options = ["train.precision=bf16", "train.frozen_steps=3", "checkpoint.every=2", "checkpoint.keep=9"]
    options += [f"train.zero={zero}", f"optimizer.name={optimizer}", "data.validation=null"]
    job = try_to_train(config_file, tmp_path / "run", *options, ranks=2)
    model = load_config(str(config_file)).model
    assert job.output.count(": alive\n") == 4, job.output
    for step in (3, 4):
        weights = {name: x for (name, slot), x in saved_tensors(tmp_path / "run", step).items() if slot == "weight"}
        still = {name for name, x in weights.items() if torch.equal(x, initial_weight(model, 0, name, x.shape))}
        assert still == {name for name in weights if claims_of(model)[name].owner == "backbone" and step == 3}
    for step in (2, 4) if zero == 1 else (2,):
        copy = shutil.copytree(tmp_path / "run", tmp_path / f"from-{step}")
        for later in (path for path in copy.glob("checkpoints/*") if path.name > f"step-{step:08d}"):
            shutil.rmtree(later)
        again = train(config_file, copy, *options, ranks=2)
        assert column(again, "loss", "grad_norm") == column(metrics(tmp_path / "run"), "loss", "grad_norm")


def test_each_group_has_its_own_rate_and_warm_up():
    options = ["optimizer={lr: 8, warmup_steps: 2, backbone_lr: 4, backbone_warmup_steps: 4, final_lr_share: 1}"]
    config = load_config("tiny", [*options, "train.frozen_steps=3"])
    rates = [learning_rates(schedules_of(config), step) for step in range(1, 9)]
    assert column(rates, "memory") == [4, *[8] * 7] and column(rates, "backbone") == [0, 0, 0, 1, 2, 3, 4, 4]


def test_a_memory_that_is_not_alive_is_named():
    values = {"h_norm": 1, "c_norm": 2, "half_life": 0.5, "read_out": 0}
    model = load_config("small", ["model.dsrn.stride=8", "model.moda=null"]).model
    (line,) = memory_health(model, {f"dsrn/{name}/7": value for name, value in values.items()})
    assert line.startswith("memory after layer 7") and line.endswith("NOT ALIVE: it forgets at once, it is not read")
