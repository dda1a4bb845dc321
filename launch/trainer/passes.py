"""The forward and backward passes of one group of lanes in a step. What they measure stays on the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from longcarry.data.loader.batches import MicroBatch
from longcarry.launch.engine.engine import Engine
from longcarry.launch.trainer import carry
from longcarry.model.decoder import Output
from longcarry.model.state import State


class Outcome(NamedTuple):
    state: State
    losses: Tensor  # [chunks]: the summed loss of each chunk
    statistics: Tensor  # [names, chunks, rows]
    names: list[str]


type GroupPasses = Callable[[Engine, list[MicroBatch], State, Tensor, bool], Outcome]


def take_passes(
    engine: Engine, chunks: list[MicroBatch], state: State, targets: Tensor, is_last: bool = False
) -> Outcome:
    """Add these chunks to the step's gradient. `targets` is the number of targets in the global batch.

    `is_last` says that no other group follows in this step.
    """
    if is_last:
        engine.expect_passes(len(chunks))
    losses = []
    statistics = []
    names: list[str] = []

    def note(output: Output) -> Tensor:
        assert output.loss is not None
        names[:] = output.statistics
        losses.append(output.loss.detach())
        statistics.append(torch.stack(list(output.statistics.values())).detach())
        return output.loss / targets

    state = carry.PROCEDURES[engine.config.train.carry](engine, chunks, state, note)
    return Outcome(state, torch.stack(losses), torch.stack(statistics, 1), names)
