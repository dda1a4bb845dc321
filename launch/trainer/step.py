"""One optimizer step: accumulate the gradient over the global batch, and update the weights."""

import math
from statistics import fmean, stdev

import torch
from torch import Tensor

from longcarry.configs.schema import Config
from longcarry.data.loader.batches import Batch
from longcarry.data.loader.layout import Layout
from longcarry.launch.engine.engine import Engine
from longcarry.launch.optim.schedule import Schedules, learning_rates
from longcarry.launch.runtime.ranks import Ranks
from longcarry.launch.trainer.dry_step import discard_gradients
from longcarry.launch.trainer.passes import GroupPasses, take_passes
from longcarry.launch.trainer.state import TrainState

REMEMBERED_LOSSES = 128
FEWEST_LOSSES_FOR_A_SPIKE = 16


def take_step(
    engine: Engine,
    layout: Layout,
    batch: Batch,
    schedules: Schedules,
    train_state: TrainState,
    passes: GroupPasses = take_passes,
) -> dict[str, float]:
    """Advance the weights and `train_state` by one step. Returns the step's measurements."""
    config = engine.config
    values = _accumulate_gradient(engine, layout, batch, train_state, passes)
    loss = values["loss"]
    if config.train.skip_spikes:
        values["spike"] = int(_is_spike(loss, train_state.recent_losses, config.train.skip_spikes))
        if values["spike"]:
            discard_gradients(engine)

    rates = learning_rates(schedules, train_state.step + 1)
    grad_norm = engine.step(rates)
    is_skipped = not math.isfinite(grad_norm)

    if is_skipped:
        train_state.states.clear_non_finite_rows()
    if math.isfinite(loss):  # spikes are remembered too, so that a lasting change of level is soon accepted
        train_state.recent_losses = [*train_state.recent_losses, loss][-REMEMBERED_LOSSES:]
    train_state.step += 1
    train_state.cursors = batch.cursors
    train_state.tokens += config.data.lanes * config.data.chunk * layout.split.chunks * len(batch.groups[0])

    values["grad_norm"] = grad_norm
    values["lr"] = rates["memory"]
    if _backbone_has_own_schedule(config):
        values["backbone_lr"] = rates["backbone"]
    values["tokens"] = train_state.tokens
    values["skipped"] = int(is_skipped)
    return values


def _accumulate_gradient(
    engine: Engine, layout: Layout, batch: Batch, train_state: TrainState, passes: GroupPasses
) -> dict[str, float]:
    """Run every pass of the step. Returns the loss and the model's statistics, as means over the global batch.

    The sums stay on the device until the last pass, so the host never waits for a micro-batch.
    """
    targets = _count_targets(batch, engine.ranks)
    states = train_state.states
    losses = []
    statistics = []
    for group, (lanes, chunks) in enumerate(zip(layout.groups, batch.groups, strict=True)):
        is_last = group == len(layout.groups) - 1
        outcome = passes(engine, chunks, states.fetch(group), targets, is_last)
        states.keep(group, outcome.state)
        losses.append(outcome.losses)
        statistics.append(outcome.statistics[:, :, : len(lanes)].flatten(1))  # the other rows are filler
    engine.end_passes()

    loss = torch.cat(losses).double().sum() / targets
    rows_in_step = engine.config.data.lanes * layout.split.ranks * len(batch.groups[0])
    means = torch.cat(statistics, 1).double().sum(1) / rows_in_step
    totals = engine.ranks.all_reduce_sum(torch.cat([loss[None], means])).tolist()
    return dict(zip(["loss", *outcome.names], totals, strict=True))


def _count_targets(batch: Batch, ranks: Ranks) -> Tensor:
    """The number of tokens in the global batch that have a target, by which the loss is divided. It is at least 1."""
    own = 0
    for chunks in batch.groups:
        own += sum(int((micro.targets >= 0).sum()) for micro in chunks)
    return ranks.all_reduce_sum(own).clamp(min=1).float()


def _is_spike(loss: float, recent_losses: list[float], deviations: float) -> bool:
    if len(recent_losses) < FEWEST_LOSSES_FOR_A_SPIKE:
        return False
    return loss > fmean(recent_losses) + deviations * stdev(recent_losses)


def _backbone_has_own_schedule(config: Config) -> bool:
    optimizer = config.optimizer
    has_own_keys = optimizer.backbone_lr is not None or optimizer.backbone_warmup_steps is not None
    return has_own_keys or config.train.frozen_steps > 0
