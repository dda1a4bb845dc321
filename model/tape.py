"""Room after a window's keys and values, so that decoding adds a token without copying the window."""

from typing import Self

import torch
from torch import Tensor

LEAST_ROOM = 64


class Tape:
    """A slot is written once, so every state that was cut from a tape stays what it was.

    Only the newest of them goes on in place. Any other, and one that finds no room, is copied to a new tape.
    """

    def __init__(self, *buffers: Tensor) -> None:
        self._buffers, self._end = buffers, 0  # keys and values, [B, slots, G, d]
        self._newest: Tensor | None = None

    def extend(self, carried: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor]) -> tuple[Self, list[Tensor]]:
        """The tape that now holds the carried keys and values followed by the new ones, and views of those."""
        tape, length = self, carried[0].shape[1] + new[0].shape[1]
        if not self._goes_on(carried[0], new[0].shape[1]):
            # Autograd forbids a later write to what it has saved.
            slots = length + (0 if torch.is_grad_enabled() else max(LEAST_ROOM, length // 8))
            tape = type(self)(*(_buffer(x, slots) for x in new))
            tape._write(carried)
        tape._write(new)
        return tape, [buffer[:, tape._end - length : tape._end] for buffer in tape._buffers]

    def last(self, count: int) -> list[Tensor]:
        """The keys and values to carry on."""
        window = [buffer[:, self._end - count : self._end] for buffer in self._buffers]
        self._newest = window[0]
        return window

    def _goes_on(self, keys: Tensor, count: int) -> bool:
        if keys is not self._newest or torch.is_grad_enabled() or self._end + count > self._buffers[0].shape[1]:
            return False
        return torch.is_inference_mode_enabled() or not keys.is_inference()

    def _write(self, pair: tuple[Tensor, Tensor]) -> None:
        begin, self._end, self._newest = self._end, self._end + pair[0].shape[1], None
        for buffer, x in zip(self._buffers, pair, strict=True):
            buffer[:, begin : self._end] = x


def _buffer(like: Tensor, slots: int) -> Tensor:
    """Laid out as one query reads it: head by head, in the precision of its scores."""
    rows, _, groups, width = like.shape
    wide = torch.promote_types(like.dtype, torch.float32)
    return like.new_empty(rows, groups, slots, width, dtype=wide).transpose(1, 2)
