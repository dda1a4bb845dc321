"""Streaks of skipped steps: when they end a run, and which checkpoint to go back to."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.launch.checkpoint.format import Checkpoint, by_step


@dataclass
class Streak:
    """Counts the latest steps in a row that changed no weight."""

    skipped: int = 0
    non_finite: int = 0  # those of them whose gradient was not finite; the others were loss spikes

    def count(self, values: Mapping[str, float]) -> None:
        if not values["skipped"]:
            self.skipped = 0
            self.non_finite = 0
            return
        self.skipped += 1
        if not values.get("spike"):
            self.non_finite += 1


def last_sound_checkpoint(folder: Path, step: int, skipped: int) -> Path | None:
    """The newest checkpoint whose weights went on to take a good step.

    One that was saved at the last good step does not count, since that step may be the one that ruined the weights.
    """
    last_good_step = step - skipped
    earlier = [path for saved, path in by_step(folder).items() if saved < last_good_step]
    return earlier[-1] if earlier else None


def require_sound(checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint that may have diverged. Call it where the user named a run, and not this checkpoint."""
    if skipped := checkpoint.record.non_finite_steps:
        sound = last_sound_checkpoint(checkpoint.path.parent, checkpoint.record.step, skipped)
        instead = f", or the last sound one, {sound}" if sound else ""
        raise UserError(
            f"{checkpoint.place} was saved after a gradient that was not finite, so its weights may have diverged; "
            f"name that checkpoint to use it anyway{instead}"
        )


def diverged(folder: Path, step: int, skipped: int) -> UserError:
    """The error that ends a run after a streak of skipped steps."""
    what = f"step {step} was skipped" if skipped == 1 else f"the last {skipped} steps were all skipped"
    sound = last_sound_checkpoint(folder, step, skipped)
    branching = f", and checkpoint.branch_from={sound}" if sound else ""
    return UserError(
        f"{what}, so the weights may have diverged. To try again, give a new run_dir, a lower optimizer.lr{branching}. "
        "If the data is at fault, go on past it with more train.steps and train.max_skipped_steps"
    )
