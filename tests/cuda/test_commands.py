"""The other commands that use a GPU."""

import json

import pytest

from tests.cuda.null_gpu import H100, RTX_4090, longcarry


def passed(outcome):
    assert outcome.status == 0, outcome.output
    assert outcome.faults == []
    return outcome.output


@pytest.mark.parametrize("card", [pytest.param(H100, marks=pytest.mark.covering), RTX_4090], ids=["sm_90", "sm_89"])
def test_eval_and_generate_take_a_trained_run(card, short_run, shards, tmp_path):
    run = tmp_path / "run"
    passed(longcarry("train", "qwen2-0.5b-dsrn-moda", *short_run, "train.steps=1", "data.lanes=2"))
    options = [f"--data={shards}/validation", f"--out={tmp_path}/eval", "--tokens=1", "--recall=64"]
    for ranks in (1, 8):
        assert "kernels: Triton, checked" in passed(longcarry("eval", run, *options, card=card, ranks=ranks))
    assert json.loads((tmp_path / "eval/eval.json").read_text())["recall"]
    for options in (["--precision=fp32"], ["--precision=bf16", "--temperature=1", "--top-p=0.9"]):
        output = passed(longcarry("generate", run, "--prompt=The river", "--tokens=3", *options, card=card))
        assert output == "The river\0\0\0\n"


@pytest.mark.covering
def test_doctor_checks_each_kernel_on_the_gpu(tmp_path):
    output = passed(longcarry("doctor", f"run_dir={tmp_path}", ranks=8))
    for subject in ("Null H100, sm_90", "Triton gated_scan", "Triton window_attention", "matrix rate in bfloat16"):
        assert subject in output
    assert "all-reduce within the node" in output
