import gc
from unittest import mock

import pytest
import torch

from longcarry.configs.load import load_config
from longcarry.launch import plan
from longcarry.launch.cli import main
from longcarry.model.decoder import Decoder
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
    return bytes_in_tensors() - before, engine.shapes


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_the_memory_estimate_is_within_a_tenth_of_what_a_rank_holds(zero, precision):
    config = load_config("tiny", [f"train.zero={zero}", f"train.precision={precision}", "data.chunk=16"])
    measured, shapes = on_ranks(2, held_between_passes, config)[0]
    estimate = sum(plan.memory(config, shapes, 2).values())
    print(f"estimate / measured: {estimate / measured:.3f}")
    assert estimate == pytest.approx(measured, rel=0.1)


def test_the_checkpoints_size_is_estimated(tmp_path):
    train("tiny", tmp_path, "train.steps=1", "eval.tokens=1")
    config = load_config("tiny")
    shapes = {name: weight.shape for name, weight in Decoder(config.model).named_parameters()}
    size = sum(file.stat().st_size for file in tmp_path.glob("checkpoints/*/*/*"))
    assert plan.checkpoint_size(config, shapes) == pytest.approx(size, rel=0.03)


def test_check_reports_on_a_7b_run_and_writes_nothing(config_file, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["check", "qwen2-7b-dsrn", f"data.train={config_file.parent}/train", "--gpus", "48", "model.eos_token_id=256"])
    output = capsys.readouterr().out
    for fact in ("4,194,304 tokens a step", "100% are repeats", "filler: 11%", '"stage": 3', "cut-invariant: holds"):
        assert fact in output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--gpus=6"], "cannot feed 6 ranks"), (["model.vocab_size=99"], "use 257 or more")]
)
def test_check_refuses_what_train_would(config_file, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["check", str(config_file), *arguments])


def sees_the_future(self, soft, *rest, itself=MoDA.forward):
    return itself(self, soft + 1e-4 * soft.roll(-1, 1), *rest)


def ignores_starts(self, x, starts, state, itself=Injector.compute):
    return itself(self, x, torch.zeros_like(starts), state)


def forgets_at_cuts(self, x, starts, state, itself=Injector.compute):
    return itself(self, x, starts, state | {"c": torch.zeros_like(state["c"])})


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
