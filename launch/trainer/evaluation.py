"""Held-out loss during training."""

import itertools

import torch

from longcarry.data.batches import pack
from longcarry.data.corpus import Corpus
from longcarry.data.lanes import Lane
from longcarry.data.layout import Layout
from longcarry.data.mixture import Mixture
from longcarry.launch.trainer.engine import Engine


@torch.no_grad()
def evaluate(engine: Engine, layout: Layout, corpus: Corpus) -> dict[str, float]:
    """The same tokens each time, whatever the seed and the ranks, each counted once, from a state of their own."""
    ranks, data, limit = engine.ranks, engine.config.data, engine.config.eval.tokens
    total, count = torch.zeros((), dtype=torch.float64, device=ranks.device), 0
    for group in layout.groups:
        lanes, state = (
            [Lane(Mixture.of(corpus), lane, data.lanes, seed=0, held_out=True) for lane in group],
            engine.zero_state(),
        )
        for _ in range(-(-limit // (data.lanes * data.chunk))) if limit else itertools.count():
            micro = pack(lanes, layout.rows, data.chunk)
            targets = int((micro.targets >= 0).sum())
            if not ranks.largest(targets):  # ZeRO-3 needs every rank in every pass
                break
            _, loss, state, _ = engine.forward(micro, state)
            assert loss is not None
            total, count = total + loss, count + targets
    tokens = int(ranks.total(count))
    return {"val_loss": ranks.total(total).item() / tokens, "val_tokens": tokens}
