"""Carried state as a transformers cache, and the starts that a mask and position ids mark."""

import torch
from torch import Tensor
from transformers import Cache

from longcarry.model.state import State


class StateCache(Cache):
    """Empty until `forward` fills it. As transformers' own caches do, it changes in place."""

    is_croppable = False

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.reset()

    def reset(self) -> None:
        self.state: State | None = None
        self.length = 0  # padding included
        self.marks: Tensor | None = None  # [B, 2]: whether a row has had a token, and whether its last was one

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    @property
    def batch_size(self) -> int:
        return -1 if self.state is None else len(self.state.position)

    def crop(self, tokens_to_remove: int) -> None:
        raise ValueError(
            "recurrent state cannot be cropped; to come back to a point, keep a copy.deepcopy of the cache"
        )

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.state is not None and self.marks is not None:
            self.state = self.state.map(lambda tensor: tensor[indices])
            self.marks = self.marks[indices]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(max(0, self.batch_size)).repeat_interleave(repeats))

    def starts(self, unmasked: Tensor, position_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """The starts [B, T] of the next chunk, and the marks after it.

        Padding runs through the model as tokens do, and only a start clears what it leaves in the state.
        """
        marks = unmasked.new_zeros(len(unmasked), 2) if self.marks is None else self.marks
        begun = torch.cat([marks[:, :1], unmasked], 1).cummax(1).values
        follows_token = torch.cat([marks[:, 1:], unmasked[:, :-1]], 1)
        starts = unmasked & ~begun[:, :-1]
        if position_ids is not None:
            starts |= unmasked & (position_ids == 0)
        goes_on = unmasked & ~starts
        if (goes_on & ~follows_token).any():
            raise ValueError("recurrent state cannot go on after right padding, or a gap in the mask; pad on the left")
        if position_ids is not None and (goes_on[:, 1:] & (position_ids.diff() != 1)).any():
            raise ValueError("position_ids must count up by one, or go back to 0 where a document starts")
        return starts, torch.stack([begun[:, -1], unmasked[:, -1]], 1)
