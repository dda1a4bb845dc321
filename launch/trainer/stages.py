"""The stages of a run: an optional one in which the backbone is frozen, and then one in which everything learns."""

from typing import NamedTuple

from longcarry.configs.schema import TrainConfig


class Stage(NamedTuple):
    frozen: bool  # whether the backbone is
    last_step: int


def stages_after(step: int, train: TrainConfig) -> list[Stage]:
    """The stages that a run still has to go through when it has taken `step` steps."""
    end_of_frozen = min(train.frozen_steps, train.steps)
    stages = []
    if step < end_of_frozen:
        stages.append(Stage(frozen=True, last_step=end_of_frozen))
    if max(step, end_of_frozen) < train.steps:
        stages.append(Stage(frozen=False, last_step=train.steps))
    return stages
