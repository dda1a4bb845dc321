"""On a CPU, torchao rounds to fp8 as a GPU does, and multiplies in fp32."""

import pytest
import torch

from longcarry.configs.load import load_config
from longcarry.kernels.checks import relative_error
from longcarry.launch.runtime import fp8
from tests.launch.ranks import column, on_ranks, train
from tests.support import DEVICE, ROOT, lively, packed, shape, zero_state

BF16 = ["train.precision=bf16", "model.hidden_size=32", "model.intermediate_size=48", "data.validation=null"]


@pytest.fixture(autouse=True)
def torchao_from_make_test(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".venv/fp8")


def test_a_run_follows_bf16_under_zero_3_and_goes_on_without_fp8(config_file, tmp_path):
    plain = train(config_file, tmp_path / "plain", *BF16, "train.steps=7", "optimizer.final_lr_share=1")
    options = [*BF16, "optimizer.final_lr_share=1", "train.zero=3", "train.activation_checkpointing=true"]
    train(config_file, tmp_path / "fp8", *options, "train.fp8=true", ranks=2)
    narrow = train(config_file, tmp_path / "fp8", *options, "train.steps=7", "--amend")
    assert column(narrow, "loss") == pytest.approx(column(plain, "loss"), rel=2e-2)


def modules_in_fp8(ranks, config_file):
    from longcarry.launch.engine.engine import Engine
    from longcarry.model.block import Execution

    engine = Engine(load_config(str(config_file), [*BF16, "train.fp8=true"]), Execution(), 1, ranks)
    return {name for name, module in engine.model.named_modules() if type(module).__name__ == "Float8Linear"}


def test_the_trainer_takes_fp8_for_the_mlps_and_nothing_else(config_file):
    (names,) = on_ranks(1, modules_in_fp8, config_file)
    assert names == {f"layers.{index}.mlp.{part}_proj" for index in (0, 1) for part in ("gate", "up", "down")}


def test_other_tokens_change_no_logit():
    model = lively(shape(dsrn=None, moda=None, sinks=0), dtype=torch.bfloat16)
    tokens, starts = packed([16, 16])
    others, _ = packed([16, 16], seed=1)
    others[:, 16:24] = tokens[:, 16:24]

    def logits(tokens):
        return model(tokens, starts, zero_state(model)).logits[:, 16:24]

    plain = logits(tokens)
    fp8.use_fp8(model, DEVICE)
    assert torch.equal(logits(tokens), logits(others))
    assert 1e-3 < relative_error(logits(tokens), plain) < 0.2
