"""The KV cache that training carries across a cut, and softmax attention over it."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from longcarry.kernels.backends import Kernels
from longcarry.model.moda import Heads
from longcarry.model.positions import Positions
from longcarry.model.ring import Ring
from longcarry.model.sinks import add_sinks, gather_sinks, relay_sinks, sinks_in_window


class Softmax(NamedTuple):
    """The settings of softmax attention."""

    kernels: Kernels
    window: int
    softcap: float | None


class KVCache(Protocol):
    """The keys and values that one layer carries: a `WindowCache`, or in decoding a `DecodingCache`."""

    @property
    def keys(self) -> Tensor: ...

    def attend(self, heads: Heads, positions: Positions, softmax: Softmax) -> tuple[Tensor, Self]:
        """The attention's output [B, T, H, d], and the cache after this chunk."""

    def tensors(self) -> dict[str, Tensor]: ...

    def map(self, function: Callable[[Tensor], Tensor]) -> Self: ...


class WindowCache(NamedTuple):
    """Its shapes never change and the host never waits for it, as compiled training needs.

    Slots that the current document has not filled hold zeros.
    """

    keys: Tensor  # [B, window, G, d]: rotated, with the newest last
    values: Tensor
    sink_keys: Tensor  # [B, sinks, G, d]: those of the document's first tokens
    sink_values: Tensor

    def attend(self, heads: Heads, positions: Positions, softmax: Softmax) -> tuple[Tensor, "WindowCache"]:
        if positions.ring is None:
            return self._attend(heads, positions, softmax)
        entering, carried = self._relay(positions.ring, heads, positions)
        out, _ = entering._attend(heads, positions, softmax)
        return out, carried

    def _relay(self, ring: Ring, heads: Heads, positions: Positions) -> tuple["WindowCache", "WindowCache"]:
        """The cache before this rank's piece, and the one to carry on. Keys and values travel side by side."""
        new = torch.cat([heads.k_hat, heads.v], 2)
        window = torch.cat([self.keys, self.values], 2)
        pieces = math.ceil(window.shape[1] / new.shape[1])
        windows = ring.slide(window, lambda entering: _slide(entering, new, positions)[1], pieces)
        own_sinks = torch.cat([self.sink_keys, self.sink_values], 2)
        sinks = relay_sinks(ring, own_sinks, new, positions) if own_sinks.shape[1] else (own_sinks, own_sinks)
        return _unpacked(windows[0], sinks[0]), _unpacked(windows[1], sinks[1])

    def _attend(self, heads: Heads, positions: Positions, softmax: Softmax) -> tuple[Tensor, "WindowCache"]:
        keys, next_keys = _slide(self.keys, heads.k_hat, positions)
        values, next_values = _slide(self.values, heads.v, positions)
        out, lse = softmax.kernels.window_attention.attend(heads.q_hat, keys, values, positions.mask, softmax.softcap)
        if positions.sink_rotation is None:
            return out, WindowCache(next_keys, next_values, self.sink_keys, self.sink_values)

        sink_keys, next_sink_keys = gather_sinks(self.sink_keys, heads.k_hat, positions)
        sink_values, next_sink_values = gather_sinks(self.sink_values, heads.v, positions)
        q = positions.sink_rotation.apply(heads.q)
        in_window = sinks_in_window(self.sink_keys.shape[1], positions.position, softmax.window)
        out = add_sinks(out, lse, q, sink_keys, sink_values, in_window, softmax.softcap)
        return out, WindowCache(next_keys, next_values, next_sink_keys, next_sink_values)

    def tensors(self) -> dict[str, Tensor]:
        return self._asdict()

    def map(self, function: Callable[[Tensor], Tensor]) -> "WindowCache":
        return WindowCache(*map(function, self))

    def filled(self, position: int) -> "WindowCache":
        """Views of only the slots that a document of `position` tokens fills."""
        first = max(0, self.keys.shape[1] - position)
        return WindowCache(
            keys=self.keys[:, first:],
            values=self.values[:, first:],
            sink_keys=self.sink_keys[:, :position],
            sink_values=self.sink_values[:, :position],
        )


def _unpacked(window: Tensor, sinks: Tensor) -> WindowCache:
    """Each part is copied, since compiled code is tied to the strides of the state."""
    parts = (*window.chunk(2, 2), *sinks.chunk(2, 2))
    return WindowCache(*[part.clone(memory_format=torch.contiguous_format) for part in parts])


def _slide(carried: Tensor, new: Tensor, positions: Positions) -> tuple[Tensor, Tensor]:
    """The carried window followed by the chunk, and the window to carry on.

    What belongs to an earlier document is replaced by zeros and not only masked, so that a NaN there goes too.
    """
    window = carried.shape[1]
    begins_a_document = positions.position[:, :1, None, None] == 0
    joined = torch.cat([carried.masked_fill(begins_a_document, 0), new], 1)
    age = torch.arange(window - 1, -1, -1, device=new.device)
    is_before_the_document = age > positions.position[:, -1:]
    return joined, joined[:, -window:].masked_fill(is_before_the_document[..., None, None], 0)
