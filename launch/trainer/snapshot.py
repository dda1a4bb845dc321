"""Copy to host memory the files of a checkpoint that this rank is to write. A rank receives no others."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import torch

from longcarry.data.loader.layout import Layout
from longcarry.launch.checkpoint.format import lane_file, optimizer_file, weight_file
from longcarry.launch.checkpoint.saver import Files
from longcarry.launch.engine.engine import Engine
from longcarry.launch.optim.exchange import Exchange, deal
from longcarry.launch.trainer.lane_states import to_host, wait_for_copies
from longcarry.launch.trainer.state import TrainState

# A rank receives about this many values in one all-to-all, or one tensor that has more. It bounds the device's memory.
ROUND_VALUES = 2**26


class Entry(NamedTuple):
    """One tensor of the checkpoint."""

    file: str
    name: str
    slot: str
    writer: int


def snapshot(engine: Engine, layout: Layout, train_state: TrainState) -> Files:
    """All ranks must call it together."""
    files = _lane_files(layout, train_state) | _frozen_files(engine) | _learning_files(engine)
    wait_for_copies(engine.ranks.device)
    return files


def rehearse_a_save(engine: Engine) -> None:
    """On a GPU, pin a save's host memory now, which torch then keeps. A lack of it then shows at once."""
    if engine.ranks.device.type == "cuda":
        _learning_files(engine)


def _learning_files(engine: Engine) -> Files:
    files: Files = {}
    for entries in _rounds(engine):
        parts, held = zip(*(engine.part_of(entry.name, entry.slot) for entry in entries), strict=True)
        exchange = Exchange(held, [entry.writer for entry in entries], engine.ranks)
        own = [entries[index] for index in exchange.owned]
        sizes = [math.prod(engine.shapes[entry.name]) for entry in own]
        for entry, values in zip(own, exchange.gather(parts).split(sizes), strict=True):
            files.setdefault(entry.file, {})[entry.slot] = to_host(values.view(engine.shapes[entry.name]))
    return files


def _rounds(engine: Engine) -> list[list[Entry]]:
    """The learning weights and their moments, dealt evenly to writers, and grouped into all-to-alls."""
    contents: dict[str, tuple[str, tuple[str, ...]]] = {}  # by file, its weight and its slots
    for name in engine.shapes:
        if moments := engine.moments_of(name):
            contents[weight_file(name)] = (name, ("weight",))
            contents[optimizer_file(name)] = (name, moments)
    sizes = {name: math.prod(shape) for name, shape in engine.shapes.items()}
    writers = deal([len(slots) * sizes[name] for name, slots in contents.values()], engine.ranks.size)
    rounds = defaultdict(list)
    received = Counter[int]()
    for (file, (name, slots)), writer in zip(contents.items(), writers, strict=True):
        for slot in slots:
            rounds[received[writer] // ROUND_VALUES].append(Entry(file, name, slot, writer))
            received[writer] += sizes[name]
    return list(rounds.values())


def _frozen_files(engine: Engine) -> Files:
    """They never change, so they need no copy."""
    return {weight_file(name): {"weight": weight} for name, weight in engine.frozen_weights.items()}


def _lane_files(layout: Layout, train_state: TrainState) -> Files:
    files: Files = {}
    for lanes, state in zip(layout.unshared().groups, train_state.states.at_rest(), strict=True):
        for row, lane in enumerate(lanes):
            filled = state.filled(row, int(state.position[row]))
            tensors = {key: to_host(part) for key, part in filled.items()}
            tensors["cursor"] = torch.tensor(train_state.cursors[lane])
            files[lane_file(lane)] = tensors
    return files
