"""The learning rate of each step."""

import math
from typing import Literal, Self

from pydantic import BaseModel

from longcarry.configs.schema import Config


class Anchor(BaseModel):
    """The step at which a run's schedule was changed, and its learning rate there. The new schedule starts from it."""

    step: int
    rate: float


class Schedule(BaseModel):
    """A linear warm-up, then a cosine, or a plateau and a linear decay. Steps count from 1."""

    peak: float
    frozen_steps: int
    warmup_steps: int
    steps: int
    shape: Literal["cosine", "wsd"]
    decay_share: float
    final_share: float
    anchor: Anchor | None = None

    def rate(self, step: int) -> float:
        if step <= self.frozen_steps:
            return 0.0
        if step <= self._end_of_warmup:
            start = self.anchor or Anchor(step=self.frozen_steps, rate=0.0)
            return start.rate + (self.peak - start.rate) * (step - start.step) / (self._end_of_warmup - start.step)
        if self.anchor is None or self.anchor.step < self._end_of_warmup:
            return self.peak * (self.final_share + (1 - self.final_share) * self._decay_left(step))
        final = min(self.anchor.rate, self.peak * self.final_share)
        return final + (self.anchor.rate - final) * self._decay_left(step) / self._decay_left(self.anchor.step)

    def following(self, before: Self, step: int) -> Self:
        """This schedule, for a run that took the steps up to `step` under `before`.

        It continues from the rate that the run has reached. The rate jumps only if the peak is another.
        """
        if self == before.model_copy(update={"anchor": None}):
            return before
        is_frozen = step <= max(self.frozen_steps, before.frozen_steps)
        has_new_peak = self.peak != before.peak and step >= self._end_of_warmup
        if is_frozen or has_new_peak:
            return self
        return self.model_copy(update={"anchor": Anchor(step=step, rate=before.rate(step))})

    @property
    def _end_of_warmup(self) -> int:
        return self.frozen_steps + self.warmup_steps

    def _decay_left(self, step: int) -> float:
        """The part of the decay that is still to come, from 1 at the end of the warm-up to 0 at the last step."""
        after_warmup = self.steps - self._end_of_warmup
        if self.shape == "cosine":
            return (1 + math.cos(math.pi * (step - self._end_of_warmup) / after_warmup)) / 2
        decay_steps = min(round(self.decay_share * (self.steps - self.frozen_steps)), after_warmup)
        return min(1.0, (self.steps - step) / decay_steps) if decay_steps else 1.0


Schedules = dict[str, Schedule]  # by group of weights


def schedules_of(config: Config) -> Schedules:
    """One schedule for each group of weights. The backbone's begins after its frozen steps."""
    optimizer = config.optimizer
    memory = Schedule(
        peak=optimizer.lr,
        frozen_steps=0,
        warmup_steps=optimizer.warmup_steps,
        steps=config.train.steps,
        shape=optimizer.schedule,
        decay_share=optimizer.decay_share,
        final_share=optimizer.final_lr_share,
    )
    own = {
        "peak": optimizer.backbone_lr,
        "warmup_steps": optimizer.backbone_warmup_steps,
        "frozen_steps": config.train.frozen_steps,
    }
    backbone = memory.model_copy(update={key: value for key, value in own.items() if value is not None})
    return {"backbone": backbone, "memory": memory}


def learning_rates(schedules: Schedules, step: int) -> dict[str, float]:
    return {group: schedule.rate(step) for group, schedule in schedules.items()}
