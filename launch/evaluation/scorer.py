"""Score rows of any length, a chunk at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from longcarry.configs.schema import ModelConfig
from longcarry.data.loader.batches import MicroBatch
from longcarry.data.loader.layout import Layout
from longcarry.launch.runtime.ranks import Ranks
from longcarry.model.decoder import Output
from longcarry.model.head import scores_by_token
from longcarry.model.positions import position_in_document
from longcarry.model.state import State


class Scores(NamedTuple):
    loss: np.ndarray  # [rows, chunk]: each token's, and 0 where its target is masked
    is_likeliest: np.ndarray  # 1 where the target was the likeliest token
    state: State  # after the chunk


class Scorer(NamedTuple):
    forward: Callable[..., Output]  # of a MicroBatch, a State, and `Decoder.forward`'s options
    zero_state: Callable[[], State]
    model: ModelConfig
    ranks: Ranks
    layout: Layout
    lanes: int
    chunk: int

    @torch.no_grad()
    def score(self, micro: MicroBatch, state: State, reset_every_window: bool = False) -> Scores:
        """With `reset_every_window`, the memories forget all once a window, while softmax attention goes on."""
        resets = None
        if reset_every_window:
            position = position_in_document(self.ranks.upload(micro.starts), state.position)
            resets = position % self.model.window == 0
        output = self.forward(micro, state, predict=scores_by_token, resets=resets)
        assert output.loss is not None
        loss, is_likeliest = output.loss.cpu().numpy()
        return Scores(loss, is_likeliest, output.state)
