"""Where each token of a chunk stands in its document. This is worked out once, for all layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import Kernels
from longcarry.model.block import accum_dtype_of
from longcarry.model.ring import Relayed, Ring, all_or_nothing


class Rotation(NamedTuple):
    """Rotary position embedding (RoPE)."""

    cos: Tensor  # [B, T, 1, d]: each angle's, in both halves
    sin: Tensor  # the same, but negated in the first half

    def apply(self, x: Tensor) -> Tensor:
        precise = x.to(self.cos.dtype)
        rotated = torch.addcmul(precise * self.cos, precise.roll(x.shape[-1] // 2, -1), self.sin)
        return rotated.to(x.dtype)


class Positions(NamedTuple):
    resets: Tensor  # [B, T], bool: where the memories clear their state
    position: Tensor  # [B, T]: counted from the document's start
    rotation: Rotation
    sink_rotation: Rotation | None  # for queries against sinks that have left the window
    mask: Any  # the window, in the form that the back end takes
    ring: Ring | None = None  # the ranks that have the pieces before and after this chunk


def position_in_document(starts: Tensor, carried: Tensor) -> Tensor:
    """[B, T]. `carried` [B] counts the tokens that each row's open document had before this chunk."""
    t = torch.arange(starts.shape[1], device=starts.device)
    latest_start = torch.where(starts, t, -carried[:, None]).cummax(1).values
    return t - latest_start


def relay_position(ring: Ring, starts: Tensor, carried: Tensor) -> Relayed:
    """The count of a document's tokens is a recurrence too, and fp64 holds it exactly."""
    added = position_in_document(starts, torch.zeros_like(carried))[:, -1] + 1
    relayed = ring.recur(carried.double(), all_or_nothing(~starts.any(1), torch.float64), added.double())
    return Relayed(relayed.entering.long(), relayed.carried.long())


def locate(starts: Tensor, carried: Tensor, model: ModelConfig, kernels: Kernels, dtype: torch.dtype) -> Positions:
    position = position_in_document(starts, carried)
    sink_rotation = None
    if model.sinks:
        sink_rotation = _rotation(position.clamp(max=model.window + model.sinks - 1), model, dtype)
    mask = kernels.window_attention.mask(first_keys(position, model.window, model.window), model.window)
    return Positions(starts, position, _rotation(position, model, dtype), sink_rotation, mask)


def _rotation(position: Tensor, model: ModelConfig, dtype: torch.dtype) -> Rotation:
    # In fp32, angles a million tokens into a document would be off by several hundredths.
    exponent = torch.arange(0, model.head_dim, 2, dtype=torch.float64, device=position.device) / model.head_dim
    angle = position[..., None, None] * model.rope_theta**-exponent
    cos = angle.cos().to(accum_dtype_of(dtype))
    sin = angle.sin().to(accum_dtype_of(dtype))
    return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


def first_keys(position: Tensor, carried: int, window: int) -> Tensor:
    """The first key that each token sees, among `carried` keys followed by the chunk's own."""
    own_key = carried + torch.arange(position.shape[1], device=position.device)
    return own_key - position.clamp(max=window - 1)
