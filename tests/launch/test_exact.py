"""`train.carry: exact` gives the gradient of a pass with no cuts."""

import numpy as np
import pytest
import torch

from longcarry.configs.load import load_config
from longcarry.data.loader.batches import Batch, MicroBatch
from longcarry.data.loader.layout import assign_lanes
from longcarry.kernels.backends import PORTABLE, triton_kernels
from longcarry.kernels.checks import relative_error
from longcarry.launch.optim.schedule import schedules_of
from longcarry.model.audit import randomise_weights
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
from longcarry.model.state import State
from tests.launch.plain import summed_loss
from tests.launch.ranks import on_ranks

CHUNKS = 8
CHUNK = 5


def gradients(ranks, config, weights, rows):
    from longcarry.launch.engine.engine import Engine
    from longcarry.launch.trainer.dry_step import start_engine
    from longcarry.launch.trainer.lane_states import LaneStates
    from longcarry.launch.trainer.state import TrainState
    from longcarry.launch.trainer.step import take_step

    layout = assign_lanes(2, 1, ranks.rank, ranks.size)
    kernels = triton_kernels() if config.train.kernels else PORTABLE
    engine = Engine(config, Execution(kernels, False, config.train.activation_checkpointing), 1, ranks)
    start_engine(engine, lambda name, _: weights[name])
    parts = (np.split(array[ranks.rank, None], CHUNKS, 1) for array in rows)
    batch = Batch([[MicroBatch(*map(np.ascontiguousarray, chunk)) for chunk in zip(*parts, strict=True)]], {})
    train_state = TrainState(LaneStates(engine, 1))
    take_step(engine, layout, batch, schedules_of(config), train_state)
    return {name: engine.get(name, "exp_avg") for name in weights}, train_state.states.fetch(0).layers[1].memories["c"]


@pytest.mark.parametrize(
    "options",
    [
        "train.zero=1",
        "train.zero=2 train.kernels=triton model.dsrn.stride=2",
        "train.zero=3",
        "train.zero=3 train.activation_checkpointing=true",
        "train.carry=detached",
    ],
)
def test_eight_chunks_give_the_uncut_gradient(config_file, options):
    layout = ["train.carry=exact", "data.lanes=2", f"data.chunk={CHUNK}", f"data.chunks_per_step={CHUNKS}"]
    config = load_config(
        str(config_file), [*layout, "optimizer.clip=null", "optimizer.betas=[0, 0.9]", *options.split()]
    )
    tokens, targets = np.random.default_rng(0).integers(257, size=(2, 2, CHUNKS * CHUNK))
    rows = MicroBatch(tokens, np.arange(CHUNKS * CHUNK) % np.array([[99], [17]]) == 0, targets)
    model = randomise_weights(Decoder(config.model))
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    actual, c = on_ranks(2, gradients, config, weights, rows)[0]
    loss, state = summed_loss(model.double(), rows, State.zeros(config.model, 2, torch.float64))
    (loss / targets.size).backward()
    worst = max(relative_error(actual[name], weight.grad) for name, weight in model.named_parameters())
    print(f"worst error {worst:.1e}")
    assert worst < 1e-5 if config.train.carry == "exact" else worst > 0.1
    assert relative_error(c, state.layers[1].memories["c"][:1]) < 1e-5
