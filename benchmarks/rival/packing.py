"""The documents of a micro-batch, in the forms that the peers' libraries take.

Each row begins a new document, because the rival carries no state.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class Packing(NamedTuple):
    starts: Tensor  # [B, T], bool
    position: Tensor  # [B, T]
    offsets: Tensor  # [documents + 1]: where each begins, with the rows laid end to end
    host_offsets: Tensor  # the same, so that fla-core need not wait for the device

    @classmethod
    def of(cls, starts: np.ndarray, device: str) -> Self:
        t = np.arange(starts.shape[1])
        starts = starts | (t == 0)
        position = t - np.maximum.accumulate(np.where(starts, t, 0), 1)
        offsets = np.append(np.flatnonzero(starts), starts.size)
        return cls(upload(starts, device), upload(position, device), upload(offsets, device), torch.from_numpy(offsets))


def upload(array: np.ndarray, device: str) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device == "cuda" else tensor
