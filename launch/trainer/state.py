"""Where a run stands, and how that comes back from a checkpoint."""

from dataclasses import dataclass, field

from safetensors.torch import load_file

from longcarry.data.loader.lanes import Cursor
from longcarry.data.loader.layout import Layout
from longcarry.launch.checkpoint.format import Checkpoint, lane_file, optimizer_file, weight_file
from longcarry.launch.checkpoint.stream import Stream
from longcarry.launch.engine.engine import Engine
from longcarry.launch.runtime.files import absolute
from longcarry.launch.trainer.dry_step import start_engine
from longcarry.launch.trainer.lane_states import LaneStates
from longcarry.model.weights import first_weights


@dataclass
class TrainState:
    """One rank's share of all that changes in training, apart from the weights and moments in the engine."""

    states: LaneStates
    cursors: dict[int, Cursor] = field(default_factory=dict)  # each lane's place in the data
    step: int = 0
    tokens: int = 0
    recent_losses: list[float] = field(default_factory=list)
    branched_from: str | None = None


def restore(engine: Engine, layout: Layout, stream: Stream, checkpoint: Checkpoint | None) -> TrainState:
    """Set up the engine and the train state from a checkpoint, or else as at the start of a run."""
    config = engine.config
    train_state = TrainState(LaneStates(engine, len(layout.groups)))
    if checkpoint is None:
        start_engine(engine, first_weights(config.model, config.seed))
        return train_state

    record = checkpoint.record
    _restore_parameters(engine, checkpoint)
    train_state.step = record.step
    train_state.tokens = record.tokens
    train_state.branched_from = absolute(config.checkpoint.branch_from) or record.branched_from
    if record.stream.is_same_data(stream):
        train_state.recent_losses = list(record.recent_losses)
    if record.stream.has_same_lanes_and_seed(stream):  # or else the data and the states start afresh
        if migration := record.stream.migration(stream):
            engine.ranks.say(migration)
        _restore_lanes(train_state, layout, stream, checkpoint)
    return train_state


def _restore_parameters(engine: Engine, checkpoint: Checkpoint) -> None:
    """The files are memory-mapped, so a rank reads only its own part of each."""
    path = checkpoint.path
    record = checkpoint.record
    start_engine(engine, lambda name, _: load_file(path / weight_file(name))["weight"], record.updates)
    for name in engine.parameters:
        was_learning = optimizer_file(name) in record.crc32  # a frozen weight has no moments
        if was_learning and engine.moments_of(name):
            for slot, moment in load_file(path / optimizer_file(name)).items():
                engine.put(name, slot, moment)


def _restore_lanes(train_state: TrainState, layout: Layout, stream: Stream, checkpoint: Checkpoint) -> None:
    for lanes, state in zip(layout.groups, train_state.states.at_rest(), strict=True):
        for row, lane in enumerate(lanes):
            saved = load_file(checkpoint.path / lane_file(lane))
            train_state.cursors[lane] = checkpoint.record.stream.convert_cursor(saved["cursor"].tolist(), stream)
            for key, view in state.filled(row, int(saved["position"])).items():
                view.copy_(saved[key])
