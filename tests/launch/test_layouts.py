"""Guarantee 4: a step does not depend on the ranks, the ZeRO stage, the micro-batch size or a restart."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from longcarry.configs.load import load_config
from longcarry.kernels.checks import relative_error
from tests.launch.plain import saved_tensors, train_plainly
from tests.launch.ranks import column, train
from tests.marks import thorough

CURVES = ("loss", "grad_norm", "lr", "tokens", "val_loss", "val_tokens", "dsrn/c_norm/1", "moda/linear_blend/0")

layouts = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 5), st.booleans())


def assert_as_one_plain_process(run_dir, lines):
    config = load_config(str(run_dir / "config.yaml"))
    curve, expected = train_plainly(config)
    actual = saved_tensors(run_dir, config.train.steps)
    print(f"worst error {max(abs(a / b - 1) for a, b in zip(column(lines, 'loss', 'grad_norm'), curve, strict=True))}")
    assert column(lines, "loss", "grad_norm") == pytest.approx(curve, rel=1e-4)
    assert actual.keys() == expected.keys()
    assert {key for key in actual if relative_error(actual[key], expected[key]) > 1e-3} == set()


def rewind(run_dir, copy):
    """The run as a crash just before its last checkpoint would leave it."""
    shutil.copytree(run_dir, copy)
    shutil.rmtree(max((copy / "checkpoints").iterdir()))
    return copy


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 2), (2, 3), thorough(3, 1)])
def test_every_layout_trains_as_one_plain_process(config_file, tmp_path, ranks, zero, micro_batch):
    lines = train(config_file, tmp_path, f"train.zero={zero}", f"train.micro_batch={micro_batch}", ranks=ranks)
    assert_as_one_plain_process(tmp_path, lines)


@pytest.mark.parametrize(
    "options",
    [
        "train.zero=1 train.offload_optimizer=true",
        "train.zero=2 train.offload_optimizer=true optimizer.clip=null",
        "train.zero=3 train.offload_optimizer=true model.tie_word_embeddings=false",
        thorough("train.zero=3 train.activation_checkpointing=true"),
        "train.zero=3 train.carry=exact model.sinks=0",
        "train.zero=2 train.activation_checkpointing=true train.carry=none",
        "train.zero=1 model.dsrn=null model.moda=null model.sinks=0 optimizer.schedule=wsd",
        "train.zero=1 optimizer.name=muon data.ramp=[[2,1]] train.micro_batch=auto",
        "train.zero=2 optimizer.name=muon train.offload_optimizer=true train.frozen_steps=2",
        "train.zero=3 optimizer.name=muon train.frozen_steps=3 train.carry=exact data.ramp=[[1,1]]",
        thorough("train.zero=3 train.frozen_steps=2 train.activation_checkpointing=true optimizer.backbone_lr=0.005"),
        thorough("train.zero=3 train.micro_batch=auto train.frozen_steps=2"),
        "train.zero=1 train.frozen_steps=4 optimizer.backbone_warmup_steps=0 model.tie_word_embeddings=false",
    ],
)
def test_every_option_trains_as_one_plain_process(config_file, tmp_path, options):
    lines = train(config_file, tmp_path, "train.micro_batch=2", *options.split(), ranks=2)
    assert_as_one_plain_process(tmp_path, lines)


def test_compiled_blocks_under_zero_3_train_as_one_plain_process(config_file, tmp_path):
    options = ["train.compile=true", "train.zero=3", "train.activation_checkpointing=true", "model.moda=null"]
    options += ["data.validation=null"]  # which would double the compiling
    assert_as_one_plain_process(tmp_path, train(config_file, tmp_path, *options, ranks=2))


@pytest.mark.thorough
def test_a_restart_on_any_other_layout_changes_nothing(config_file, tmp_path_factory):
    @settings(max_examples=4)
    @given(layouts, layouts, st.integers(3, 7), st.integers(0, 99))
    def holds(before, after, lanes, seed):
        def run(run_dir, ranks, zero, micro_batch, offload):
            layout = [f"train.zero={zero}", f"train.micro_batch={micro_batch}", f"train.offload_optimizer={offload}"]
            return train(config_file, run_dir, f"data.lanes={lanes}", f"seed={seed}", *layout, ranks=ranks)

        folder = tmp_path_factory.mktemp("restart")
        unbroken = run(folder / "unbroken", *before)
        resumed = run(rewind(folder / "unbroken", folder / "resumed"), *after)
        assert column(resumed, *CURVES) == pytest.approx(column(unbroken, *CURVES), rel=1e-4)
        assert_as_one_plain_process(folder / "resumed", resumed)

    holds()


@pytest.mark.parametrize(
    ("zero", "precision", "offload"),
    [(1, "bf16", False), thorough(2, "fp32", False), (2, "bf16", True), (3, "bf16", False), thorough(3, "fp32", True)],
)
def test_a_restart_on_the_same_layout_is_exact_to_the_bit(config_file, tmp_path, zero, precision, offload):
    options = [f"train.zero={zero}", f"train.precision={precision}", f"train.offload_optimizer={offload}"]
    unbroken = train(config_file, tmp_path / "unbroken", *options, ranks=2)
    resumed = train(config_file, rewind(tmp_path / "unbroken", tmp_path / "resumed"), *options, ranks=2)
    assert column(resumed, *CURVES) == column(unbroken, *CURVES)
    records = {(tmp_path / run / "checkpoints/step-00000006/checkpoint.json").read_text() for run in tmp_path.iterdir()}
    assert len(records) == 1  # it holds every file's checksum
    plain, _ = train_plainly(load_config(str(config_file)))
    assert column(resumed, "loss", "grad_norm") == pytest.approx(plain, rel=3e-2)


def test_two_ranks_then_one_then_four(config_file, tmp_path):
    options = ["train.steps=20", "checkpoint.every=7", "checkpoint.keep=9"]
    unbroken = train(config_file, tmp_path / "unbroken", *options, ranks=2)
    run_dir = shutil.copytree(tmp_path / "unbroken", tmp_path / "moved")
    for after, ranks, zero in ((7, 1, 3), (14, 4, 2)):
        for later in (path for path in run_dir.glob("checkpoints/*") if path.name > f"step-{after:08d}"):
            shutil.rmtree(later)
        lanes = run_dir.glob(f"checkpoints/step-{after:08d}/lanes/*")
        assert sum(load_file(lane)["position"] > 8 for lane in lanes) >= 2  # in mid-document, past the window
        moved = train(config_file, run_dir, *options, f"train.zero={zero}", "train.micro_batch=1", ranks=ranks)
    print(f"worst error {max(abs(a['loss'] / b['loss'] - 1) for a, b in zip(moved, unbroken, strict=True)):.1e}")
    assert column(moved, *CURVES) == pytest.approx(column(unbroken, *CURVES), rel=1e-4)


def test_in_a_branch_onto_another_mixture_a_source_goes_on_from_its_place(config_file, tmp_path):
    train(config_file, tmp_path / "trunk", "train.steps=3")
    data = f"data.train={{added: {config_file.parent}/validation, main: {config_file.parent}/train}}"
    train(
        config_file,
        tmp_path / "branch",
        f"checkpoint.branch_from={tmp_path}/trunk",
        data,
        "data.validation=null",
        "train.steps=4",
    )
    for lane in range(5):
        (then,), (added, now) = (
            load_file(tmp_path / f"{run}/checkpoints/step-0000000{step}/lanes/00000{lane}.safetensors")[
                "cursor"
            ].tolist()
            for run, step in (("trunk", 3), ("branch", 4))
        )
        assert now[:3] >= then[:3] > [0, 0, 0] and added[3] + now[3] == 32
        assert now[3] or not then[2]  # an open document is finished first


def test_a_branch_goes_on_from_any_checkpoint_under_its_own_schedule_and_data(config_file, tmp_path):
    trunk = train(config_file, tmp_path / "trunk")
    branch = f"checkpoint.branch_from={tmp_path}/trunk/checkpoints/step-00000003"
    same = train(config_file, tmp_path / "same", branch)
    assert column(same, "step", *CURVES) == column(trunk[3:], "step", *CURVES)
    assert column(train(config_file, tmp_path / "same", branch, "train.steps=7"), "step") == [4, 5, 6, 7]
    cool_down = ["train.steps=8", "optimizer.schedule=wsd", "optimizer.decay_share=0.25", "optimizer.final_lr_share=0"]
    other_data = [f"data.train={config_file.parent}/validation", "data.validation=null", "data.lanes=2"]
    cooled = train(
        config_file, tmp_path / "cooled", f"checkpoint.branch_from={tmp_path}/trunk", *cool_down, *other_data
    )
    assert (
        column(cooled, "step", "lr") == pytest.approx([7, trunk[-1]["lr"] / 2, 8, 0])
        and cooled[0]["loss"] < trunk[1]["loss"]
    )
