"""Where each token of a chunk stands in its document. Worked out once, for all layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import Kernels


class Rotation(NamedTuple):
    cos: Tensor  # [B, T, 1, d]: each angle's, in both halves
    sin: Tensor  # negated in the first half

    def apply(self, x: Tensor) -> Tensor:
        wide = x.to(self.cos.dtype)
        return torch.addcmul(wide * self.cos, wide.roll(x.shape[-1] // 2, -1), self.sin).to(x.dtype)


class Positions(NamedTuple):
    starts: Tensor  # [B, T], bool
    position: Tensor  # [B, T]: counted from the document's start
    rotation: Rotation
    sink_rotation: Rotation | None  # for queries against sinks that have left the window
    mask: Any  # the window, in the form that the back end takes


def locate(starts: Tensor, carried: Tensor, model: ModelConfig, kernels: Kernels, dtype: torch.dtype) -> Positions:
    """`carried` [B] counts the tokens that each row's open document had before this chunk."""
    t = torch.arange(starts.shape[1], device=starts.device)
    position = t - torch.where(starts, t, -carried[:, None]).cummax(1).values

    def rotation(position: Tensor) -> Rotation:
        # In fp32, angles a million tokens into a document would be off by several hundredths.
        exponent = torch.arange(0, model.head_dim, 2, dtype=torch.float64, device=starts.device) / model.head_dim
        angle = position[..., None, None] * model.rope_theta**-exponent
        wide = torch.promote_types(dtype, torch.float32)
        cos, sin = angle.cos().to(wide), angle.sin().to(wide)
        return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    sink_rotation = rotation(position.clamp(max=model.window + model.sinks - 1)) if model.sinks else None
    mask = kernels.window_attention.mask(first_keys(position, model.window, model.window), model.window)
    return Positions(starts, position, rotation(position), sink_rotation, mask)


def first_keys(position: Tensor, carried: int, window: int) -> Tensor:
    """The first key that each token sees, among `carried` keys followed by the chunk's own."""
    return carried + torch.arange(position.shape[1], device=position.device) - position.clamp(max=window - 1)
