"""What DeepSpeed does with our gradients. Adam hides a wrong scale, so these read gradients from its first moment."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

from longcarry.configs.load import load_config
from longcarry.data.loader.batches import Batch, MicroBatch
from longcarry.data.loader.lanes import MASKED
from longcarry.data.loader.layout import assign_lanes
from longcarry.kernels.checks import relative_error
from longcarry.launch.optim.schedule import schedules_of
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
from longcarry.model.state import State
from longcarry.model.weights import initial_weight, initialise
from tests.launch.plain import summed_loss
from tests.launch.ranks import on_ranks
from tests.support import flat

each_stage = pytest.mark.parametrize("zero", [1, 2, 3])


@pytest.fixture
def configured(config_file, zero):
    fixed = [f"train.zero={zero}", "optimizer.clip=null", "optimizer.betas=[0, 0.9]", "data.chunks_per_step=1"]
    return lambda *overrides: load_config(str(config_file), [*fixed, *overrides])


def started(config, ranks, rows=1):
    from longcarry.launch.engine.engine import Engine
    from longcarry.launch.trainer.dry_step import start_engine

    engine = Engine(config, Execution(), rows, ranks)
    start_engine(engine, lambda name, shape: initial_weight(config.model, config.seed, name, shape))
    return engine


def whole(engine, slot):
    return {name: engine.get(name, slot).clone() for name in engine.shapes}


def random_rows(rows, chunk):
    random = np.random.default_rng(0)
    tokens, targets = random.integers(257, size=(2, rows, chunk))
    return MicroBatch(tokens, np.arange(chunk) % 11 == np.zeros((rows, 1)), targets)


def step_on(engine, rows, states):
    from longcarry.launch.trainer.lane_states import LaneStates
    from longcarry.launch.trainer.state import TrainState
    from longcarry.launch.trainer.step import take_step

    layout = assign_lanes(len(rows.tokens), 1, engine.ranks.rank, engine.ranks.size)
    groups = [[MicroBatch(*(array[list(lanes)] for array in rows))] for lanes in layout.groups]
    train_state = TrainState(LaneStates(engine, len(states)))
    for group, state in enumerate(states):
        train_state.states.keep(group, state)
    values = take_step(engine, layout, Batch(groups, {}), schedules_of(engine.config), train_state)
    states[:] = train_state.states.at_rest()
    return values


def one_step(ranks, config, rows):
    engine = started(config, ranks)
    return step_on(engine, rows, [engine.zero_state()] * 2)["loss"], whole(engine, "exp_avg")


@each_stage
def test_unequal_targets_and_a_wholly_masked_micro_batch_give_one_processs_gradient(configured):
    config = configured("data.lanes=4")
    rows = random_rows(4, 16)
    rows.targets[1] = MASKED
    rows.targets[3, 2:] = MASKED
    rows.targets[0, :3] = MASKED
    model = initialise(Decoder(config.model), config.seed)
    expected = summed_loss(model, rows, State.zeros(config.model, 4))[0] / (rows.targets >= 0).sum()
    expected.backward()
    for loss, gradients in on_ranks(2, one_step, config, rows):
        assert loss == pytest.approx(expected.item(), rel=1e-6)
        assert max(relative_error(gradients[name], weight.grad) for name, weight in model.named_parameters()) < 1e-4


def norm_and_gradients(ranks, config, rows):
    engine = started(config, ranks)
    values = step_on(engine, rows, [engine.zero_state()] * (6 // ranks.size))
    return values["grad_norm"], flat(whole(engine, "exp_avg")), flat(whole(engine, "weight"))


@pytest.mark.parametrize("zero", [1])
@pytest.mark.parametrize("clip", ["null", 0.01, 1000])
def test_our_update_for_zero_1_in_bf16_is_deepspeeds_for_zero_2(configured, clip):
    options = ["train.precision=bf16", "data.lanes=6", f"optimizer.clip={clip}", "optimizer.eps=1e-3"]
    rows = random_rows(6, 16)
    (expected,) = on_ranks(1, norm_and_gradients, configured(*options, "train.zero=2"), rows)
    for norm, gradients, weights in on_ranks(2, norm_and_gradients, configured(*options), rows):
        assert norm == pytest.approx(expected[0], rel=1e-5)
        assert relative_error(gradients, expected[1]) < 1e-5 and relative_error(weights, expected[2]) < 1e-5


def sizes_between_passes(ranks, config):
    engine = started(config, ranks)
    loss = engine.forward(random_rows(1, 16), engine.zero_state()).loss
    return loss.item(), {weight.numel() for name, weight in engine.parameters.items() if name.startswith("layers.0")}


@pytest.mark.parametrize("zero", [3])
def test_zero_3_keeps_no_weight_whole_so_small_models_do_not_pass_by_luck(configured):
    for loss, sizes in on_ranks(2, sizes_between_passes, configured("model.num_hidden_layers=8")):
        assert loss == pytest.approx(16 * math.log(257), rel=0.02)
        assert sizes == {0}


def gradients_of_one_and_of_many(ranks, config, many):
    engine = started(config, ranks)
    micro = random_rows(1, 2)
    gradients = []
    for count in (1, many):
        for _ in range(count):
            engine.backward(engine.forward(micro, engine.zero_state()).loss)
        engine.step({"backbone": 0, "memory": 0})
        gradients.append(flat(whole(engine, "exp_avg")))
    return gradients


@each_stage
def test_1024_bf16_micro_batches_add_up_as_in_fp32(configured):
    bare = ["model.num_hidden_layers=1", "model.dsrn=null", "model.moda=null", "model.sinks=0", "data.chunk=2"]
    ((one, many),) = on_ranks(1, gradients_of_one_and_of_many, configured("train.precision=bf16", *bare), 1024)
    assert relative_error(many, 1024 * one) < 1e-5


def gate_biases(ranks, config):
    engine = started(config, ranks)
    before = engine.get("injectors.0.b_g", "weight").clone()
    for _ in range(3):
        step_on(engine, random_rows(2, 16), [engine.zero_state()])
    return before, engine.get("injectors.0.b_g", "weight")


@each_stage
def test_under_bf16_a_long_half_life_is_kept_and_gate_biases_move(configured):
    config = configured(
        "train.precision=bf16", "model.dsrn.half_life=[1, 4096]", "optimizer.eps=1e-20", "optimizer.lr=2e-3"
    )
    before, after = on_ranks(2, gate_biases, config)[0]
    assert math.log(2) / torch.nn.functional.softplus(before[-1].double()) == pytest.approx(4096, rel=1e-5)
    assert ((after - before).abs() > 1e-6).all() and ((after - before).abs() < 2**-6).all()  # less than bf16 can show


def poisoned_step(ranks, config):
    engine = started(config, ranks)
    rows = random_rows(2, 16)
    rows.starts[:] = False
    states = [engine.zero_state()]
    step_on(engine, rows, states)
    before = [flat(whole(engine, slot)) for slot in ("weight", "exp_avg", "exp_avg_sq")]
    if ranks.rank == 1:
        states[0].layers[1].memories["c"][0, 0] = math.nan
    skipped = step_on(engine, rows, states)
    position = states[0].position.item()
    unchanged = all(map(torch.equal, before, (flat(whole(engine, s)) for s in ("weight", "exp_avg", "exp_avg_sq"))))
    return skipped["grad_norm"], unchanged, position, step_on(engine, rows, states)["grad_norm"], engine.updates


@each_stage
@pytest.mark.parametrize("options", ["train.precision=bf16", "train.offload_optimizer=true"])
def test_a_nan_on_one_rank_skips_the_step_on_all_and_restarts_its_lane(configured, options):
    results = on_ranks(2, poisoned_step, configured(options))
    for rank, (norm, unchanged, position, next_norm, updates) in enumerate(results):
        assert math.isnan(norm) and unchanged
        assert position == (0 if rank == 1 else 32)
        assert math.isfinite(next_norm) and updates == {"backbone": 2, "memory": 2}


def waits_for_the_device(ranks, config):
    from deepspeed.accelerator import get_accelerator

    engine = started(config, ranks)
    counts = []
    for lanes in (1, 1, 1, 1, 6):  # DeepSpeed's timers begin after a few steps
        with mock.patch.object(get_accelerator(), "synchronize") as synchronize:
            step_on(engine, random_rows(lanes, 16), [engine.zero_state()] * lanes)
        counts.append(synchronize.call_count)
    return counts


@pytest.mark.parametrize("zero", [1])
def test_the_host_waits_for_the_device_no_more_often_with_more_micro_batches(configured):
    (counts,) = on_ranks(1, waits_for_the_device, configured("train.precision=bf16"))
    assert counts[-1] == counts[-2]


def misaligned_in_a_pass(ranks, config):
    from longcarry.model.block import Block

    engine = started(config, ranks)
    found = {}

    def look(block, _):
        found.update({weight: weight.data_ptr() % 16 for weight in block.parameters()})

    for block in engine.model.modules():
        if isinstance(block, Block):
            block.register_forward_pre_hook(look)
    step_on(engine, random_rows(2, 16), [engine.zero_state()] * 2)
    return len(found), [name for name, weight in engine.parameters.items() if found.get(weight)]


@each_stage
@pytest.mark.parametrize(("ranks", "precision"), [(1, "bf16"), (2, "bf16"), (1, "fp32")])
def test_every_weight_that_compiled_code_reads_begins_at_a_multiple_of_16_bytes(configured, ranks, precision):
    for seen, misaligned in on_ranks(ranks, misaligned_in_a_pass, configured(f"train.precision={precision}")):
        assert seen > 50 and misaligned == []


def linear_is_torchs_own(ranks, config):
    before = torch.nn.functional.linear
    started(config, ranks)
    return torch.nn.functional.linear is before


@pytest.mark.parametrize("zero", [3])
def test_zero_3_does_not_replace_linear_with_what_torch_2_11_cannot_compile(configured):
    assert on_ranks(1, linear_is_torchs_own, configured()) == [True]


def graphs_after_the_dry_step(ranks, config):
    from torch._dynamo.utils import counters

    from longcarry.launch.engine.engine import Engine
    from longcarry.launch.trainer.dry_step import start_engine
    from longcarry.launch.trainer.lane_states import LaneStates
    from longcarry.launch.trainer.state import TrainState
    from longcarry.launch.trainer.step import take_step

    with torch.compiler.set_stance(force_backend="eager"):
        engine = Engine(config, Execution(compiled=True), 1, ranks)
        start_engine(engine, lambda name, shape: initial_weight(config.model, config.seed, name, shape))
        at_start = counters["stats"]["unique_graphs"]
        batch = Batch([[random_rows(1, 16) for _ in range(3)]], {})
        train_state = TrainState(LaneStates(engine, 1))
        coordinator = engine._deepspeed.optimizer.parameter_offload.get_param_coordinator()
        with mock.patch.object(coordinator, "_invalidate_trace", wraps=coordinator._invalidate_trace) as lost:
            take_step(engine, assign_lanes(1, 1, 0, 1), batch, schedules_of(engine.config), train_state)
    return at_start, counters["stats"]["unique_graphs"], lost.call_count


@pytest.mark.parametrize("zero", [3])
def test_an_exact_step_compiles_nothing_new_and_zero_3_keeps_fetching_ahead(configured):
    config = configured("train.carry=exact", "data.chunks_per_step=3", "model.moda=null", "data.validation=null")
    ((at_start, after_a_step, lost_traces),) = on_ranks(1, graphs_after_the_dry_step, config)
    assert at_start == after_a_step == 7  # three kinds of pass through a layer and an injector, and the loss
    assert lost_traces == 0
