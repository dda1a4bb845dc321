"""A CPU rounds to fp8 as a GPU does, and multiplies in fp32."""

import pytest
import torch

from longcarry.kernels.backends import PORTABLE
from longcarry.kernels.checks import relative_error
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
from tests.launch.ranks import column, train
from tests.support import DEVICE, lively, packed, shape, zero_state

BF16 = ["train.precision=bf16", "model.hidden_size=32", "model.intermediate_size=48", "data.validation=null"]


def test_a_run_follows_bf16_under_zero_3_and_goes_on_without_fp8(config_file, tmp_path):
    plain = train(config_file, tmp_path / "plain", *BF16, "train.steps=7", "optimizer.final_lr_share=1")
    options = [*BF16, "optimizer.final_lr_share=1", "train.zero=3", "train.activation_checkpointing=true"]
    train(config_file, tmp_path / "fp8", *options, "train.fp8=true", ranks=2)
    narrow = train(config_file, tmp_path / "fp8", *options, "train.steps=7", "--amend")
    assert column(narrow, "loss") == pytest.approx(column(plain, "loss"), rel=2e-2)
    assert column(narrow, "loss")[0] != pytest.approx(column(plain, "loss")[0], rel=1e-7)


def test_other_tokens_change_no_logit():
    model = lively(shape(dsrn=None, moda=None, sinks=0), dtype=torch.bfloat16)
    tokens, starts = packed([16, 16])
    others, _ = packed([16, 16], seed=1)
    others[:, 16:24] = tokens[:, 16:24]

    def logits(tokens, model):
        return model(tokens, starts, zero_state(model)).logits[:, 16:24]

    narrow = Decoder(model.config, Execution(PORTABLE.in_fp8())).to(DEVICE, torch.bfloat16)
    narrow.load_state_dict(model.state_dict())
    assert torch.equal(logits(tokens, narrow), logits(others, narrow))
    assert 1e-3 < relative_error(logits(tokens, narrow), logits(tokens, model)) < 0.2
