"""Passes over filler, which is a batch without targets. They go through all the work of training and learn nothing."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from longcarry.data.loader.batches import MicroBatch, pack
from longcarry.launch.engine.engine import Engine
from longcarry.launch.trainer import carry
from longcarry.model.head import scores_by_token
from longcarry.model.weights import WeightOf


def start_engine(engine: Engine, weight_of: WeightOf, updates: Mapping[str, int] | None = None) -> None:
    """Set every weight, and take a dry step. Set the optimizer's moments afterwards, since that step decays them.

    The dry step copies the fp32 weights to the working ones. It also compiles every graph, and meets any lack of
    memory, before the run has cost anything.
    """
    for name, shape in engine.shapes.items():
        engine.put(name, "weight", weight_of(name, shape))
    dry_step(engine)
    if engine.config.evaluates:
        with torch.no_grad():
            whole_chunk = pack([], engine.rows, engine.config.data.chunk)
            engine.forward_alone(whole_chunk, engine.zero_state(), predict=scores_by_token)
    engine.set_updates(updates)


def dry_step(engine: Engine) -> None:
    """Take a step on filler at a learning rate of 0, with each kind of pass that the run's steps have."""
    config = engine.config
    chunks = [filler(engine) for _ in range(min(2, engine.split.rounds(config.data.chunks_per_step)))]
    procedure = carry.PROCEDURES[config.train.carry]
    procedure(engine, chunks, engine.zero_state(), carry.summed_loss)
    grad_norm = engine.step(dict.fromkeys(engine.updates, 0.0))
    if grad_norm != 0:
        raise RuntimeError("a batch with no targets gave a gradient")


def discard_gradients(engine: Engine) -> None:
    """Make the engine skip its next update. A NaN gradient is the one way to do that under every ZeRO stage."""
    if engine.sums_locally:
        engine.spoil_gradients()
    else:
        engine.backward(filler_loss(engine) * math.nan)


def filler_loss(engine: Engine) -> Tensor:
    output = engine.forward(filler(engine), engine.zero_state())
    return carry.summed_loss(output)


def filler(engine: Engine) -> MicroBatch:
    return pack([], engine.rows, engine.split.length(engine.config.data.chunk))
