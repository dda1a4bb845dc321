"""One optimizer step."""

import math
from statistics import fmean, stdev

import torch

from longcarry.data.loader.batches import Batch
from longcarry.data.loader.layout import Layout
from longcarry.launch.engine.engine import Engine
from longcarry.launch.optim.schedule import Schedules, learning_rates
from longcarry.launch.trainer.passes import GroupPasses, take_passes
from longcarry.launch.trainer.state import TrainState

REMEMBERED_LOSSES = 128
LOSSES_TO_JUDGE_BY = 16


def take_step(
    engine: Engine,
    layout: Layout,
    batch: Batch,
    schedules: Schedules,
    progress: TrainState,
    passes: GroupPasses = take_passes,
) -> dict[str, float]:
    """Advance the weights and `progress`. Returns the step's measurements."""
    config, recent = engine.config, progress.recent_losses
    values = _accumulate(engine, layout, batch, progress, passes)
    if deviations := config.train.skip_spikes:
        can_judge = len(recent) >= LOSSES_TO_JUDGE_BY
        values["spike"] = int(can_judge and values["loss"] > fmean(recent) + deviations * stdev(recent))
    if values.get("spike"):
        engine.discard_gradients()
    rates = learning_rates(schedules, progress.step + 1)
    grad_norm = engine.step(rates)
    if skipped := not math.isfinite(grad_norm):
        progress.states = [state.without_non_finite_rows() for state in progress.states]
    if math.isfinite(values["loss"]):  # spikes too, so that a lasting change of level is soon accepted
        progress.recent_losses = [*recent, values["loss"]][-REMEMBERED_LOSSES:]
    progress.step, progress.cursors = progress.step + 1, batch.cursors
    progress.tokens += config.data.lanes * config.data.chunk * len(batch.groups[0])
    values |= {"grad_norm": grad_norm, "lr": rates["memory"]}
    if config.train.frozen_steps or {config.optimizer.backbone_lr, config.optimizer.backbone_warmup_steps} != {None}:
        values["backbone_lr"] = rates["backbone"]
    return values | {"tokens": progress.tokens, "skipped": int(skipped)}


def _accumulate(
    engine: Engine, layout: Layout, batch: Batch, progress: TrainState, passes: GroupPasses
) -> dict[str, float]:
    """Sums stay on the device until the last pass, so the host never waits for a micro-batch."""
    ranks, data = engine.ranks, engine.config.data
    targets = ranks.all_reduce_sum(sum(int((micro.targets >= 0).sum()) for chunks in batch.groups for micro in chunks))
    targets = targets.clamp(min=1).float()
    losses = []
    measured = []
    for group, (lanes, chunks) in enumerate(zip(layout.groups, batch.groups, strict=True)):
        outcome = passes(engine, chunks, progress.states[group], targets)
        progress.states[group] = outcome.state
        losses.append(outcome.losses)
        measured.append(outcome.statistics[:, :, : len(lanes)].flatten(1))  # without filler rows
    loss = torch.cat(losses).double().sum() / targets
    means = torch.cat(measured, 1).double().sum(1) / (data.lanes * len(batch.groups[0]))
    return dict(
        zip(["loss", *outcome.names], ranks.all_reduce_sum(torch.cat([loss[None], means])).tolist(), strict=True)
    )
