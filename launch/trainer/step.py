"""One optimizer step."""

import math

import torch

from longcarry.data.batches import Batch
from longcarry.data.layout import Layout
from longcarry.launch.trainer.engine import Engine
from longcarry.model.state import State


def take_step(engine: Engine, layout: Layout, batch: Batch, states: list[State], lr: float) -> dict[str, float]:
    """Advance `states`, one for each group of lanes, and the weights. Returns the step's measurements.

    Sums stay on the device until the optimizer has run, so the host never waits for a micro-batch.
    """
    ranks, data = engine.ranks, engine.config.data
    targets = ranks.total(sum(int((micro.targets >= 0).sum()) for chunks in batch.groups for micro in chunks))
    targets = targets.clamp(min=1).float()
    losses, measured = [], []
    for group, (lanes, chunks) in enumerate(zip(layout.groups, batch.groups, strict=True)):
        for micro in chunks:
            _, loss, state, statistics = engine.forward(micro, states[group])
            assert loss is not None
            engine.backward(loss / targets)
            states[group] = state.map(torch.Tensor.detach)
            losses.append(loss.detach())
            measured.append(torch.stack(list(statistics.values()))[:, : len(lanes)].detach())  # without filler rows
    grad_norm = engine.step(lr)
    if not math.isfinite(grad_norm):
        states[:] = [state.without_non_finite_rows() for state in states]

    loss = torch.stack(losses).double().sum() / targets
    means = torch.cat(measured, 1).double().sum(1) / (data.lanes * data.chunks_per_step)
    values = ranks.total(torch.cat([loss[None], means])).tolist()
    return dict(zip(["loss", *statistics], values, strict=True)) | {"grad_norm": grad_norm, "lr": lr}
