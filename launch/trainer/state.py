"""Where a run stands, and how that becomes a checkpoint's tensors and comes back from them."""

import math
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file
from torch import Tensor

from longcarry.data.loader.lanes import Cursor
from longcarry.data.loader.layout import Layout
from longcarry.launch.checkpoint.format import Checkpoint, lane_file, optimizer_file, weight_file
from longcarry.launch.checkpoint.stream import Stream
from longcarry.launch.engine.engine import Engine
from longcarry.launch.runtime.files import absolute
from longcarry.model.state import State
from longcarry.model.weights import first_weights

Files = dict[str, dict[str, Tensor]]


@dataclass
class TrainState:
    """One rank's share of all that is not in the engine."""

    states: list[State]  # by group of lanes
    cursors: dict[int, Cursor] = field(default_factory=dict)  # by lane
    step: int = 0
    tokens: int = 0
    recent_losses: list[float] = field(default_factory=list)
    branched_from: str | None = None


def snapshot(engine: Engine, layout: Layout, progress: TrainState) -> Files:
    """The files that this rank is to write, copied to host memory. All ranks must call it together."""
    files: Files = {}
    loads = [0] * engine.ranks.size
    for name, shape in sorted(engine.shapes.items(), key=lambda item: -math.prod(item[1])):
        for file, slots in ((weight_file(name), ("weight",)), (optimizer_file(name), engine.moments_of(name))):
            writer = loads.index(min(loads))
            loads[writer] += len(slots) * math.prod(shape)
            for slot in slots:
                whole = engine.get(name, slot)
                if writer == engine.ranks.rank:
                    files.setdefault(file, {})[slot] = _on_host(whole)
    for lanes, state in zip(layout.groups, progress.states, strict=True):
        for row, lane in enumerate(lanes):
            filled = {key: _on_host(part) for key, part in state.filled(row, int(state.position[row])).items()}
            files[lane_file(lane)] = filled | {"cursor": torch.tensor(progress.cursors[lane])}
    return files


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def restore(engine: Engine, layout: Layout, stream: Stream, checkpoint: Checkpoint | None) -> TrainState:
    """Set up the engine, from a checkpoint or from the seed. Files are mapped, so a rank reads only its own part."""
    config, progress = engine.config, TrainState([engine.zero_state() for _ in layout.groups])
    if checkpoint is None:
        engine.begin(first_weights(config.model, config.seed))
        return progress
    path = checkpoint.path
    record = checkpoint.record
    engine.begin(lambda name, _: load_file(path / weight_file(name))["weight"], record.updates)
    for name in engine.parameters:
        if engine.moments_of(name) and optimizer_file(name) in record.crc32:  # a frozen weight has none
            for slot, moment in load_file(path / optimizer_file(name)).items():
                engine.put(name, slot, moment)
    progress.step, progress.tokens = record.step, record.tokens
    progress.branched_from = absolute(config.checkpoint.branch_from) or record.branched_from
    if record.stream.is_same_data(stream):
        progress.recent_losses = list(record.recent_losses)
    if not record.stream.deals_as(stream):
        return progress
    if migration := record.stream.migration(stream):
        engine.ranks.say(migration)
    for lanes, state in zip(layout.groups, progress.states, strict=True):
        for row, lane in enumerate(lanes):
            saved = load_file(path / lane_file(lane))
            progress.cursors[lane] = record.stream.carry_over(saved["cursor"].tolist(), stream)
            for key, view in state.filled(row, int(saved["position"])).items():
                view.copy_(saved[key])
    return progress
