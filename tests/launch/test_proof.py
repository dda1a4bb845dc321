"""The proof before a run's first step. tests/cuda shows that on a GPU it launches every kernel that training does."""

from unittest import mock

import pytest
import torch

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config
from longcarry.kernels.backends import PORTABLE
from longcarry.model.block import Execution
from tests.launch.ranks import launch, on_ranks

CHUNK = 300


def with_gradient_times(factor, x):
    return x.detach() + factor * (x - x.detach())


def right_scan(*arguments):
    return PORTABLE.gated_scan(*arguments)


def scan_wrong_only_at_the_runs_length(inputs, *rest):
    return PORTABLE.gated_scan(with_gradient_times(1.5 if inputs.shape[:2] == (2, CHUNK) else 1, inputs), *rest)


def scan_that_drops_the_states_gradient(inputs, bias, starts, state, *rest):
    return PORTABLE.gated_scan(inputs, bias, starts, with_gradient_times(0, state), *rest)


def scan_wrong_in_a_middle_chunk(inputs, bias, starts, state, *rest):
    states, last = PORTABLE.gated_scan(inputs, bias, starts, state, *rest)
    return states, with_gradient_times(-3 if state.requires_grad else 1, last)


def scan_that_loses_the_fast_state(inputs, bias, starts, state, surprise, weight):
    return PORTABLE.gated_scan(inputs, bias, starts, 0 * state if surprise is None else state, surprise, weight)


def scan_wrong_without_gradients(*arguments):
    states, last = PORTABLE.gated_scan(*arguments)
    return states if torch.is_grad_enabled() else states.flip(1), last


def depth_wrong_with_many_sources(q, kv, softcap):
    return PORTABLE.depth_attention(q, with_gradient_times(1 if len(kv) == 1 else 2, kv), softcap)


def depth_with_a_trace_of_rounding(q, kv, softcap):
    """With one source, the keys' gradient is exactly 0 in the reference."""
    trace = 1e-7 * (kv - kv.detach()).sum((0, 3))
    return PORTABLE.depth_attention(q, kv, softcap) + trace


def loss_with_a_wrong_gradient(x, weight, *rest):
    return PORTABLE.loss(x, with_gradient_times(0.5, weight), *rest)


def verdict(ranks, config, kernels, frozen=False):
    from longcarry.launch.trainer import proof

    try:
        with mock.patch("longcarry.launch.runtime.ranks.say") as say:
            proof.prove(config, Execution(PORTABLE._replace(**kernels[ranks.rank])), 2, ranks, frozen)
    except UserError as error:
        return str(error)
    return say.call_args and say.call_args.args[0]


@pytest.fixture
def configured(config_file):
    fixed = [f"data.chunk={CHUNK}", "model.num_hidden_layers=6"]
    return lambda *overrides: load_config(str(config_file), [*fixed, *overrides])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("options", ["train.precision=fp32", "train.precision=bf16 train.carry=exact"])
def test_right_kernels_pass_and_the_log_says_so(configured, options, frozen):
    kernels = {"depth_attention": depth_with_a_trace_of_rounding}
    (said,) = on_ranks(1, verdict, configured(*options.split()), [kernels], frozen)
    assert said.startswith(f"proof: passed on [2, {CHUNK}] tokens")


@pytest.mark.parametrize(
    ("operation", "kernel", "carry", "named"),
    [
        ("gated_scan", scan_wrong_only_at_the_runs_length, "detached", "the gradient of injectors.2"),
        ("gated_scan", scan_that_drops_the_states_gradient, "exact", "across a cut"),
        ("gated_scan", scan_wrong_in_a_middle_chunk, "exact", "the gradient of injectors.2"),
        ("gated_scan", scan_wrong_without_gradients, "detached", "of pass 3"),
        ("depth_attention", depth_wrong_with_many_sources, "detached", "layers.2.self_attn.moda.W_d"),
        ("loss", loss_with_a_wrong_gradient, "detached", "the gradient of lm_head.weight"),
    ],
)
def test_a_fault_on_one_rank_stops_all_and_is_named(configured, operation, kernel, carry, named):
    config = configured("train.precision=bf16", f"train.carry={carry}")
    first, second = on_ranks(2, verdict, config, [{"gated_scan": right_scan}, {operation: kernel}])
    assert first == second
    assert "wrong on 1 of 2 ranks: on rank 1 (" in first and named in first


def test_in_a_ring_a_fault_is_laid_at_its_own_rank(configured):
    config = configured("train.context_parallel=2", "train.carry=exact", "train.precision=bf16")
    right = {"gated_scan": right_scan}
    assert on_ranks(2, verdict, config, [right, right])[0].startswith("proof: passed")
    kernels = [right, {"gated_scan": scan_wrong_only_at_the_runs_length}]
    assert "wrong on 1 of 2 ranks: on rank 1 (" in on_ranks(2, verdict, config, kernels)[0]


def test_the_loss_of_a_state_that_lives_for_a_few_tokens_shows_even_in_a_long_chunk(configured):
    config = configured("data.chunk=8192", "model.moda=null", "train.precision=bf16")
    (said,) = on_ranks(1, verdict, config, [{"gated_scan": scan_that_loses_the_fast_state}])
    assert "the first outputs of pass" in said


def test_a_gradient_that_is_only_rounding_is_no_fault(configured):
    config = configured("model.window=1", "model.sinks=0", "model.moda=null", "train.precision=bf16")
    assert on_ranks(1, verdict, config, [{"gated_scan": right_scan}])[0].startswith("proof: passed")


def train_under_a_compiler_that_miscompiles(arguments):
    from longcarry.launch.cli import main
    from longcarry.model import block

    def miscompiled(is_compiled, compute):
        if not is_compiled:
            return compute
        return lambda module, x, *rest: compute(module, with_gradient_times(0.9, x), *rest)

    with mock.patch.object(block, "compiled_if", miscompiled), torch.compiler.set_stance("force_eager"):
        main(["train", *arguments])


def test_a_run_whose_compiled_layers_are_wrong_takes_no_step(config_file, tmp_path):
    job = launch(
        1, train_under_a_compiler_that_miscompiles, [str(config_file), f"run_dir={tmp_path}", "train.compile=true"]
    )
    assert job.failed and "would learn from wrong gradients" in job.output and "Traceback" not in job.output
    assert not (tmp_path / "metrics.jsonl").exists()


def fp8_mlp_that_doubles(*arguments):
    return 2 * PORTABLE.fp8_mlp(*arguments)


def test_a_device_that_computes_fp8_wrongly_is_refused(configured):
    widths = ["model.hidden_size=32", "model.intermediate_size=48", "model.vocab_size=272", "data.chunk=304"]
    config = configured("train.precision=bf16", "train.fp8=true", *widths)
    right = {"mlp": PORTABLE.fp8_mlp, "loss": PORTABLE.fp8_loss}
    assert on_ranks(1, verdict, config, [right])[0].startswith("proof: passed")
    assert "layers.0.mlp" in on_ranks(1, verdict, config, [right | {"mlp": fp8_mlp_that_doubles}])[0]
