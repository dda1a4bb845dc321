"""On a CPU, torchao rounds to fp8 as a GPU does, and multiplies in fp32."""

import pytest
import torch

from longcarry.kernels.checks import relative_error
from longcarry.launch.trainer import fp8
from tests.launch.ranks import column, train
from tests.support import DEVICE, ROOT, lively, packed, shape, zero_state

BF16 = ["train.precision=bf16", "model.hidden_size=32", "model.intermediate_size=48", "data.validation=null"]


@pytest.fixture(autouse=True)
def torchao_from_make_test(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".venv/fp8")


def test_a_run_follows_bf16_under_zero_3_and_goes_on_without_fp8(config_file, tmp_path):
    plain = train(config_file, tmp_path / "plain", *BF16, "train.steps=7", "optimizer.final_lr_share=1")
    options = [*BF16, "optimizer.final_lr_share=1", "train.zero=3", "train.activation_checkpointing=true"]
    train(config_file, tmp_path / "fp8", *options, "train.fp8=true", ranks=2)
    narrow = train(config_file, tmp_path / "fp8", *options, "train.steps=7")
    assert column(narrow, "loss") == pytest.approx(column(plain, "loss"), rel=2e-2)


def test_other_tokens_change_no_logit():
    model = lively(shape(dsrn=None, moda=None, sinks=0), dtype=torch.bfloat16)
    (tokens, starts), (others, _) = packed([16, 16]), packed([16, 16], seed=1)
    others[:, 16:24] = tokens[:, 16:24]

    def logits(tokens):
        return model(tokens, starts, zero_state(model)).logits[:, 16:24]

    plain = logits(tokens)
    fp8.use_fp8(model, DEVICE)
    assert torch.equal(logits(tokens), logits(others))
    assert 1e-3 < relative_error(logits(tokens), plain) < 0.2


def test_a_device_that_computes_fp8_wrongly_is_refused(monkeypatch):
    monkeypatch.setattr(fp8, "use_fp8", lambda mlp, _: mlp.down_proj.weight.data.mul_(2))
    assert "off by 1.00" in fp8.fp8_fault(shape(), DEVICE, compiled=False)
