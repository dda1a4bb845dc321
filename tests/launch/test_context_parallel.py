"""Ranks that share a lane give the loss and the gradient of one that has it alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config
from longcarry.data.loader.batches import Batch, MicroBatch
from longcarry.data.loader.layout import layout_of
from longcarry.kernels.checks import relative_error
from longcarry.launch.optim.schedule import schedules_of
from longcarry.model.audit import randomise_weights
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
from longcarry.model.state import State
from tests.launch.plain import summed_loss
from tests.launch.ranks import column, on_ranks, train, try_to_train
from tests.launch.test_layouts import CURVES, assert_as_one_plain_process, rewind
from tests.launch.test_own_memory import EXAMPLE, edited, using
from tests.marks import thorough

CHUNK = 3  # the window of 8 reaches over three ranks, and the two sinks can lie on two
# One document, and others that end with a piece, in mid-piece, at every token, and in the next round.
DOCUMENT_LENGTHS = np.array([[999], [6], [7], [1], [11]])
READ_FROM_ADAM = ["optimizer.clip=null", "optimizer.betas=[0, 0.9]"]


def rows_of(config):
    length = config.data.chunks_per_step * CHUNK
    tokens, targets = np.random.default_rng(0).integers(257, size=(2, len(DOCUMENT_LENGTHS), length))
    return MicroBatch(tokens, np.arange(length) % DOCUMENT_LENGTHS == 0, targets)


def one_step(ranks, config, weights, rows):
    """Returns the step's loss and gradient, the carried state, and the number of forward passes."""
    from longcarry.launch.engine.engine import Engine
    from longcarry.launch.trainer.dry_step import start_engine
    from longcarry.launch.trainer.lane_states import LaneStates
    from longcarry.launch.trainer.state import TrainState
    from longcarry.launch.trainer.step import take_step

    layout = layout_of(config, ranks.rank, ranks.size)
    engine = Engine(
        config, Execution(activation_checkpointing=config.train.activation_checkpointing), layout.rows, ranks
    )
    start_engine(engine, lambda name, _: weights[name])
    pieces = [np.split(array, config.data.chunks_per_step, 1)[ranks.rank :: ranks.size] for array in rows]
    batch = Batch([[MicroBatch(*map(np.ascontiguousarray, piece)) for piece in zip(*pieces, strict=True)]], {})
    train_state = TrainState(LaneStates(engine, 1))
    passes = []
    engine.model.embed_tokens.register_forward_hook(lambda *_: passes.append(1))
    loss = take_step(engine, layout, batch, schedules_of(config), train_state)["loss"]
    gradients = {name: engine.get(name, "exp_avg").clone() for name in weights}
    engine.close()
    return loss, gradients, train_state.states.fetch(0).tensors(), len(passes)


def steps_of(ranks, configs, weights):
    return [one_step(ranks, config, weights, rows_of(config)) for config in configs]


def in_a_ring(config_file, ranks, rounds, *options):
    layout = [f"train.context_parallel={ranks}", f"data.chunks_per_step={rounds * ranks}", f"data.chunk={CHUNK}"]
    return load_config(str(config_file), [*layout, "train.carry=exact", *READ_FROM_ADAM, *options])


@pytest.mark.parametrize("ranks", [thorough(2), 3, thorough(4)])
def test_a_ring_gives_the_uncut_gradient_at_each_stage(config_file, ranks):
    configs = [in_a_ring(config_file, ranks, 3, f"train.zero={zero}") for zero in (1, 2, 3)]
    configs.append(in_a_ring(config_file, ranks, 1, "train.zero=3", "train.activation_checkpointing=true"))
    model = randomise_weights(Decoder(configs[0].model))
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    results = on_ranks(ranks, steps_of, configs, weights)[0]

    for config, (loss, gradients, state, passes) in zip(configs, results, strict=True):
        rows = rows_of(config)
        model.double().zero_grad()
        uncut_loss, uncut_state = summed_loss(model, rows, State.zeros(config.model, 5, torch.float64))
        (uncut_loss / rows.targets.size).backward()
        worst = max(relative_error(gradients[name], weight.grad) for name, weight in model.named_parameters())
        print(f"worst error {worst:.1e}")
        assert worst < 1e-5
        assert loss == pytest.approx(uncut_loss.item() / rows.targets.size, rel=1e-6)
        assert max(relative_error(state[key], tensor) for key, tensor in uncut_state.tensors().items()) < 1e-5
        assert passes == 2 * config.data.chunks_per_step // ranks - 1  # a single round needs no extra pass


def logits_after_a_nan(ranks, config):
    """The first of three ranks reads a document that is not finite. The next one begins on the second rank."""
    from longcarry.launch.engine.rings import join_ring

    model = randomise_weights(Decoder(config.model))
    with torch.no_grad():
        model.embed_tokens.weight[0] = torch.nan
    tokens = torch.full((1, CHUNK), ranks.rank)
    starts = torch.tensor([[ranks.rank < 2, False, False]])
    streams = []
    model.norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0].detach()))
    state = model(tokens, starts, State.zeros(config.model, 1), ring=join_ring(config, ranks)).state
    return bool(streams[0].isfinite().all()), all(tensor.isfinite().all() for tensor in state.tensors().values())


def test_a_nan_does_not_cross_a_start_on_another_rank(config_file):
    first, second, third = on_ranks(3, logits_after_a_nan, in_a_ring(config_file, 3, 1))
    assert first == (False, True) and second[0] and third[0]


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, "data.lanes=1 train.zero=2"),  # whole chunks, between which the gradient stops
        (4, "data.lanes=2 train.carry=none data.chunks_per_step=1 train.zero=3"),  # two rings, on halves of a chunk
        thorough(3, "data.lanes=2 data.chunk=12 train.carry=exact data.ramp=[[2,1]] train.frozen_steps=2"),  # on thirds
        thorough(4, "train.context_parallel=2 train.carry=exact optimizer.name=muon train.micro_batch=auto"),
    ],
)
def test_a_run_in_rings_trains_as_one_plain_process(config_file, tmp_path, ranks, options):
    assert_as_one_plain_process(tmp_path, train(config_file, tmp_path, *options.split(), ranks=ranks))


def test_a_checkpoint_resumes_with_or_without_a_ring(config_file, tmp_path):
    options = ["data.lanes=3", "train.carry=exact", "train.micro_batch=2"]
    in_ring = [*options, "train.context_parallel=2", "train.offload_state=true"]
    curves = [name for name in CURVES if "/" not in name] + ["data/tokens/main", "attended_keys"]
    alone = train(config_file, tmp_path / "alone", *options)
    joined = train(config_file, rewind(tmp_path / "alone", tmp_path / "joined"), *in_ring, ranks=2)
    assert column(joined, *curves) == pytest.approx(column(alone, *curves), rel=1e-4)
    longer = train(config_file, tmp_path / "alone", *options, "train.steps=8")
    parted = train(config_file, tmp_path / "joined", *options, "train.steps=8")
    assert column(parted, *curves) == pytest.approx(column(longer, *curves), rel=1e-4)


def with_a_ring(folder, ring):
    """The example memory with the changes that docs/own-memory.md shows. It hands the scan `ring`."""
    scan = "self.execution.kernels.gated_scan"
    file = edited(folder, "state: MemoryState) ->", "state: MemoryState, ring=None) ->")
    text = file.read_text().replace(f"h_last = {scan}(", f"relayed = scan_in({ring}, {scan}, ")
    file.write_text("from longcarry.model.ring import scan_in\n" + text.replace("h_last", "relayed.carried"))
    return file


def test_a_users_memory_is_split_if_it_relays_its_state_and_else_refused_by_name(config_file, tmp_path):
    for file, message in ((EXAMPLE, "the memory gru cannot be split"), (with_a_ring(tmp_path, None), "gru relays")):
        job = try_to_train(config_file, tmp_path / "refused", *using(file), "data.lanes=1", ranks=2)
        assert job.failed and message in job.output, job.output
    options = [*using(with_a_ring(tmp_path, "ring")), "data.lanes=1", "train.carry=exact", "train.steps=3"]
    in_ring = train(config_file, tmp_path / "ring", *options, ranks=2)
    alone = train(config_file, tmp_path / "alone", *options)
    assert column(in_ring, "loss", "grad_norm") == pytest.approx(column(alone, "loss", "grad_norm"), rel=1e-4)


@given(st.integers(1, 12), st.integers(1, 24), st.integers(2, 8), st.sampled_from(["exact", "detached"]))
def test_each_token_of_a_step_goes_to_one_rank_or_the_layout_is_refused(config_file, lanes, ranks, chunks, carry):
    options = [f"data.lanes={lanes}", f"data.chunks_per_step={chunks}", "data.chunk=12", f"train.carry={carry}"]
    config = load_config(str(config_file), options)
    try:
        layouts = [layout_of(config, rank, ranks) for rank in range(ranks)]
    except UserError as error:
        assert ranks > lanes and 12 % ranks and "cannot share" in str(error)
        return
    taken = np.zeros((lanes, chunks * 12), int)
    for groups, _, split in layouts:
        assert (split.ranks > 1) == (ranks > lanes)
        for group in groups:
            taken.reshape(lanes, split.rounds(chunks), split.ranks, split.length(12))[list(group), :, split.place] += 1
    assert (taken == 1).all()
