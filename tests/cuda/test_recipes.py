"""Each recipe at its real size: steps, an evaluation, a save, a resume, and more steps."""

import re
import shutil
from typing import NamedTuple

import pytest

from longcarry.configs.load import recipe_names
from longcarry.launch.cli import main
from tests.cuda.null_gpu import A100, H100, RTX_4090, Card, longcarry
from tests.cuda.sources import source_for
from tests.launch.ranks import column, metrics


class Case(NamedTuple):
    recipe: str
    card: Card
    ranks: int
    keys: str = ""
    covering: bool = False

    def __str__(self):
        return f"{self.recipe} on {self.ranks} x sm_{self.card.architecture} {self.keys}".strip()


EXACT = "train.carry=exact data.chunks_per_step=2"
HPZ = "train.zero=3 train.hpz=4 train.keep_weights=false"
OFFLOAD = "train.offload_optimizer=true"
RECOMPUTE = "train.activation_checkpointing=true"
SAMPLES = "eval.prompts=[river] eval.sample_tokens=2"

# The cards that docs/cuda-check.md states.
AS_STATED = [
    Case("qwen2-7b-dsrn", A100, 8, "train.zero=3"),
    Case("qwen2-7b-dsrn", H100, 1024, "train.zero=3 data.lanes=1024"),
    Case("qwen2-0.5b-staged", H100, 8, "train.frozen_steps=2"),
    Case("qwen2-0.5b-dsrn-moda", H100, 8, covering=True),
    Case("qwen2-0.5b-dsrn-moda", A100, 1),
    Case("qwen2-0.5b-dsrn-moda", RTX_4090, 8, "train.micro_batch=1"),
    Case("qwen2-0.5b-dsrn", H100, 1),
    Case("qwen2-0.5b-dsrn-long", H100, 8),
    Case("wyrm", RTX_4090, 1),
    Case("smollm2-135m-staged", RTX_4090, 1, "train.frozen_steps=2"),
    Case("small", RTX_4090, 1),
    Case("tiny", RTX_4090, 1),
    Case("recall", RTX_4090, 1),
]
WITH_OPTIONS = [
    Case("qwen2-0.5b-staged", H100, 8, f"train.frozen_steps=2 {HPZ} data.chunks_per_step=2", covering=True),
    Case("qwen2-0.5b-dsrn", H100, 8, "train.zero=3 train.keep_weights=true"),
    Case(
        "qwen2-0.5b-dsrn", RTX_4090, 1, f"train.micro_batch=auto train.fp8=true data.lanes=8 {SAMPLES}", covering=True
    ),
    Case("wyrm", A100, 8, f"train.zero=2 train.context_parallel=2 {OFFLOAD}", covering=True),
    Case("qwen2-0.5b-dsrn", H100, 8, "train.micro_batch=auto"),
    Case("qwen2-0.5b-dsrn-long", H100, 64, "data.lanes=1 data.chunk=16384 data.chunks_per_step=64 model.sinks=4"),
    Case("qwen2-7b-dsrn", H100, 256),
    Case("qwen2-0.5b-dsrn", H100, 8, "train.offload_state=true"),
    Case("qwen2-0.5b-dsrn", H100, 8, f"model.memories.gru.file=examples/min_gru.py model.dsrn=null {EXACT}"),
    Case("qwen2-0.5b-dsrn", H100, 8, f"train.fp8=true train.zero=3 {RECOMPUTE} {OFFLOAD} {SAMPLES}"),
    Case("qwen2-0.5b-dsrn", H100, 8, f"{OFFLOAD} optimizer.name=adamw"),
    Case("qwen2-0.5b-dsrn", A100, 8, f"train.compile=false {EXACT}"),
    Case("qwen2-0.5b-dsrn-moda", H100, 1, f"train.zero=3 data.lanes=4 {RECOMPUTE} {EXACT}"),
    Case("qwen2-0.5b-dsrn-moda", H100, 8, "train.zero=2 train.frozen_steps=2"),
    Case("qwen2-0.5b-dsrn-moda", H100, 1024, "data.lanes=2048"),
]
CASES = [pytest.param(case, marks=[pytest.mark.covering] * case.covering) for case in AS_STATED + WITH_OPTIONS]


@pytest.mark.covering
def test_every_recipe_has_a_case():
    assert {case.recipe for case in AS_STATED} == set(recipe_names())


def estimated_peak(arguments, case, capsys):
    main(["check", *arguments, f"--gpus={case.ranks}", f"--gpu-memory={case.card.gib}"])
    number, unit = re.search(r"memory a GPU: ([\d,.]+) (\w+)", capsys.readouterr().out).groups()
    return float(number.replace(",", "")) * {"GiB": 2**30, "MiB": 2**20}[unit]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_starts_steps_saves_and_resumes(case, short_run, tmp_path, capsys):
    arguments = [case.recipe, *short_run, *source_for(case.recipe, tmp_path / "source"), *case.keys.split()]
    # A staged run is saved and resumed while frozen, and thaws on its way to the third step.
    for steps, beginning in ((1, "starting"), (3, "resuming")):
        outcome = longcarry("train", *arguments, f"train.steps={steps}", card=case.card, ranks=case.ranks)
        assert outcome.status == 0, outcome.output
        assert outcome.faults == []
        for line in ("kernels: Triton, checked", "proof: passed", f"ranks: {case.ranks} on cuda", beginning):
            assert line in outcome.output
        assert "Warning" not in outcome.output
        if case.recipe.startswith("qwen2-0.5b-dsrn") and case.card == H100 and not case.keys:
            assert "replayed from a CUDA graph" in outcome.output
    lines = metrics(tmp_path / "run")
    assert column(lines, "step") == [1, 2, 3] and "val_loss" in lines[-1]
    shutil.rmtree(tmp_path / "run")

    if chosen := re.findall(r"auto chose (\d+)", outcome.output):
        arguments.append(f"train.micro_batch={chosen[-1]}")
    peak = max(outcome.peaks)
    estimate = estimated_peak(arguments, case, capsys)
    print(f"{case}: the allocator's peak is {peak / 2**30:.2f} GiB, and check gives {estimate / peak:.3f} of that")
    assert estimate == pytest.approx(peak, rel=0.1, abs=2**26)  # cuBLAS's workspaces differ by card
