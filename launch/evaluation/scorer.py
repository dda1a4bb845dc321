"""Score rows of any length, a chunk at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from longcarry.configs.schema import ModelConfig
from longcarry.data.loader.batches import MicroBatch
from longcarry.data.loader.layout import Layout
from longcarry.launch.runtime.ranks import Ranks
from longcarry.model.decoder import Output
from longcarry.model.state import State


class Scorer(NamedTuple):
    forward: Callable[..., Output]  # of a MicroBatch, a State, and `Decoder.forward`'s options
    zero_state: Callable[[], State]
    model: ModelConfig
    ranks: Ranks
    layout: Layout
    lanes: int
    chunk: int

    @torch.no_grad()
    def scores(self, chunks: Iterator[MicroBatch], *forgetful: bool) -> Iterator[tuple[MicroBatch, np.ndarray]]:
        """Each chunk with its `token_scores`, once for each value of `forgetful`: [len(forgetful), 2, rows, chunk]."""
        states = [self.zero_state() for _ in forgetful]
        for micro in chunks:
            outputs = [
                self.forward(micro, state, by_token=True, forgetful=forgets)
                for state, forgets in zip(states, forgetful, strict=True)
            ]
            states = [output.state for output in outputs]
            yield micro, torch.stack([output.loss for output in outputs if output.loss is not None]).cpu().numpy()
