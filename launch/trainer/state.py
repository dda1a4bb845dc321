"""Where a run stands, and how that becomes a checkpoint's tensors and comes back from them."""

import math
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file
from torch import Tensor

from longcarry.data.loader.lanes import Cursor
from longcarry.data.loader.layout import Layout
from longcarry.launch.checkpoint.format import Checkpoint, lane_file, optimizer_file, weight_file
from longcarry.launch.checkpoint.saver import Files
from longcarry.launch.checkpoint.stream import Stream
from longcarry.launch.engine.engine import Engine
from longcarry.launch.runtime.files import absolute
from longcarry.launch.trainer.dry_step import start_engine
from longcarry.model.state import State
from longcarry.model.weights import first_weights


@dataclass
class TrainState:
    """One rank's share of all that changes in training, apart from the weights and moments in the engine."""

    states: list[State]  # the carried state of each group of lanes
    cursors: dict[int, Cursor] = field(default_factory=dict)  # each lane's place in the data
    step: int = 0
    tokens: int = 0
    recent_losses: list[float] = field(default_factory=list)
    branched_from: str | None = None


def snapshot(engine: Engine, layout: Layout, train_state: TrainState) -> Files:
    """Copy to host memory the files that this rank is to write. All ranks must call it together."""
    return _parameter_files(engine) | _lane_files(layout, train_state)


def _parameter_files(engine: Engine) -> Files:
    """Each file of weights or moments, the largest first, goes to the rank that has the least to write so far."""
    files: Files = {}
    loads = [0] * engine.ranks.size
    sizes = {name: math.prod(shape) for name, shape in engine.shapes.items()}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        slots_by_file = {weight_file(name): ("weight",), optimizer_file(name): engine.moments_of(name)}
        for file, slots in slots_by_file.items():
            writer = loads.index(min(loads))
            loads[writer] += len(slots) * sizes[name]
            for slot in slots:
                whole = engine.get(name, slot)
                if writer == engine.ranks.rank:
                    files.setdefault(file, {})[slot] = _on_host(whole)
    return files


def _lane_files(layout: Layout, train_state: TrainState) -> Files:
    files: Files = {}
    for lanes, state in zip(layout.groups, train_state.states, strict=True):
        for row, lane in enumerate(lanes):
            filled = state.filled(row, int(state.position[row]))
            tensors = {key: _on_host(part) for key, part in filled.items()}
            tensors["cursor"] = torch.tensor(train_state.cursors[lane])
            files[lane_file(lane)] = tensors
    return files


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def restore(engine: Engine, layout: Layout, stream: Stream, checkpoint: Checkpoint | None) -> TrainState:
    """Set up the engine and the train state from a checkpoint, or else as at the start of a run."""
    config = engine.config
    train_state = TrainState([engine.zero_state() for _ in layout.groups])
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
    if record.stream.has_same_lanes_and_seed(
        stream
    ):  # with other lanes or another seed, the data and the states start afresh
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
    for lanes, state in zip(layout.groups, train_state.states, strict=True):
        for row, lane in enumerate(lanes):
            saved = load_file(checkpoint.path / lane_file(lane))
            train_state.cursors[lane] = checkpoint.record.stream.convert_cursor(saved["cursor"].tolist(), stream)
            for key, view in state.filled(row, int(saved["position"])).items():
                view.copy_(saved[key])
