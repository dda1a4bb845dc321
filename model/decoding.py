"""The KV cache for decoding. It grows with the text, and adds a token without copying the window."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.backends import PORTABLE
from longcarry.kernels.common.softcap import cap
from longcarry.model.block import accum_dtype_of
from longcarry.model.moda import Heads
from longcarry.model.positions import Positions, first_keys
from longcarry.model.sinks import add_sinks, gather_sinks, sinks_in_window
from longcarry.model.window import Softmax, WindowCache

LEAST_SPARE_SLOTS = 64


class KVBuffer:
    """Keys and values with spare slots behind them.

    A slot is written only once, so every cache that views a buffer stays what it was. Only the newest of those caches
    goes on in place. Any other, and one that finds no spare slots, is copied to a new buffer.
    """

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors  # the keys and the values, each [B, slots, G, d]
        self._end = 0
        self._newest_keys: Tensor | None = None

    def extend(self, carried: tuple[Tensor, Tensor], new: tuple[Tensor, Tensor]) -> Self:
        """The buffer that now ends with the carried keys and values, followed by the new ones."""
        added = new[0].shape[1]
        if self._can_go_on(carried[0], added):
            self._write(new)
            return self
        slots = carried[0].shape[1] + added
        if not torch.is_grad_enabled():  # autograd forbids a later write to a tensor that it has saved
            slots += max(LEAST_SPARE_SLOTS, slots // 8)
        buffer = type(self)(*(allocate(tensor, slots) for tensor in new))
        buffer._write(carried)
        buffer._write(new)
        return buffer

    def last(self, count: int) -> list[Tensor]:
        """Views of the newest keys and values."""
        return [tensor[:, self._end - count : self._end] for tensor in self._tensors]

    def carry_on(self, count: int) -> list[Tensor]:
        """As `last`, for the one cache that may go on in place."""
        keys, values = self.last(count)
        self._newest_keys = keys
        return [keys, values]

    def _can_go_on(self, keys: Tensor, added: int) -> bool:
        if keys is not self._newest_keys or torch.is_grad_enabled():
            return False
        if self._end + added > self._tensors[0].shape[1]:
            return False
        return torch.is_inference_mode_enabled() or not keys.is_inference()

    def _write(self, keys_and_values: tuple[Tensor, Tensor]) -> None:
        begin = self._end
        self._end += keys_and_values[0].shape[1]
        self._newest_keys = None
        for tensor, written in zip(self._tensors, keys_and_values, strict=True):
            tensor[:, begin : self._end] = written


def allocate(like: Tensor, slots: int) -> Tensor:
    """Laid out as one query reads it: head by head, in the precision of its scores."""
    rows, _, groups, head_dim = like.shape
    return like.new_empty(rows, groups, slots, head_dim, dtype=accum_dtype_of(like.dtype)).transpose(1, 2)


class DecodingCache(NamedTuple):
    """The host looks at the positions, and leaves out the work that they do not need."""

    window: WindowCache  # with only as many slots as the longest row fills
    buffer: KVBuffer

    @property
    def keys(self) -> Tensor:
        return self.window.keys

    def attend(self, heads: Heads, positions: Positions, softmax: Softmax) -> tuple[Tensor, "DecodingCache"]:
        by_row = positions.position.tolist()
        lowest = min(map(min, by_row))
        highest = max(map(max, by_row))
        if highest < softmax.window:  # no sink has left a window
            positions = positions._replace(sink_rotation=None)

        length = heads.q.shape[1]
        buffer = self.buffer.extend((self.window.keys, self.window.values), (heads.k_hat, heads.v))
        keys, values = buffer.last(self.keys.shape[1] + length)
        extended = self.window._replace(keys=keys, values=values)
        has_all_sinks = lowest >= extended.sink_keys.shape[1]
        if length == 1 and has_all_sinks:
            out = _attend_one_token(extended, heads, positions, softmax, lowest)
        else:
            out, extended = _attend_chunk(extended, heads, positions, softmax)
        keys, values = buffer.carry_on(min(highest + 1, softmax.window - 1))
        return out, DecodingCache(extended._replace(keys=keys, values=values), buffer)

    def tensors(self) -> dict[str, Tensor]:
        return self.window.tensors()

    def map(self, function: Callable[[Tensor], Tensor]) -> "DecodingCache":
        return DecodingCache(self.window.map(function), self.buffer)


def _attend_chunk(
    cache: WindowCache, heads: Heads, positions: Positions, softmax: Softmax
) -> tuple[Tensor, WindowCache]:
    """`cache` already ends with the chunk's keys and values. It is returned with the chunk's sinks too."""
    carried = cache.keys.shape[1] - heads.q.shape[1]
    first = first_keys(positions.position, carried, softmax.window)
    out, lse = PORTABLE.window_attention.attend(heads.q_hat, cache.keys, cache.values, first, softmax.softcap)
    sinks = cache.sink_keys.shape[1]
    if not sinks:
        return out, cache
    sink_keys, next_sink_keys = gather_sinks(cache.sink_keys, heads.k_hat, positions)
    sink_values, next_sink_values = gather_sinks(cache.sink_values, heads.v, positions)
    if positions.sink_rotation:
        q = positions.sink_rotation.apply(heads.q)
        in_window = sinks_in_window(sinks, positions.position, softmax.window)
        out = add_sinks(out, lse, q, sink_keys, sink_values, in_window, softmax.softcap)
    return out, cache._replace(sink_keys=next_sink_keys, sink_values=next_sink_values)


def _attend_one_token(cache: WindowCache, heads: Heads, positions: Positions, softmax: Softmax, lowest: int) -> Tensor:
    """`cache` already ends with the token's key and value. `lowest` is the lowest position in any row."""
    carried = cache.keys.shape[1] - 1
    sinks = cache.sink_keys.shape[1]
    parts = [Part(heads.q_hat, cache.keys, cache.values)]
    sees_every_key = lowest >= carried
    if positions.sink_rotation:
        parts.append(Part(positions.sink_rotation.apply(heads.q), cache.sink_keys, cache.sink_values))
        sees_every_key = lowest >= softmax.window + sinks - 1
    if sees_every_key:
        return one_query(parts, None, softmax.softcap)

    slot = torch.arange(carried + 1, device=heads.q.device)
    hidden = slot < first_keys(positions.position, carried, softmax.window)
    if positions.sink_rotation:
        in_window = sinks_in_window(sinks, positions.position, softmax.window)
        hidden = torch.cat([hidden, in_window.flatten(1)], 1)
    return one_query(parts, hidden, softmax.softcap)


class Part(NamedTuple):
    """Some keys and values [B, S, G, d], and the query [B, 1, H, d] as it is rotated for them."""

    query: Tensor
    keys: Tensor
    values: Tensor


def one_query(parts: list[Part], hidden: Tensor | None, softcap: float | None) -> Tensor:
    """One softmax over all parts. It reads keys and values where they lie, once for each group of heads.

    `hidden` [B, all the parts' S] marks the keys to leave out. The first part's keys give the precision.
    """
    q, k, v = parts[0]
    accum_dtype = k.dtype
    rows, _, groups, head_dim = k.shape
    queries = [part.query.to(accum_dtype).view(rows, groups, -1, head_dim) for part in parts]
    if len(parts) == 1 and hidden is None and softcap is None:
        out = F.scaled_dot_product_attention(queries[0], k.transpose(1, 2), v.transpose(1, 2))
        return out.reshape(q.shape).to(q.dtype)

    products = []
    for query, part in zip(queries, parts, strict=True):
        products.append(query @ part.keys.to(accum_dtype).permute(0, 2, 3, 1))
    scores = cap(torch.cat(products, -1) * head_dim**-0.5, softcap)
    if hidden is not None:
        scores = scores.masked_fill(hidden[:, None, None], -torch.inf)
    weights = scores.softmax(-1).split_with_sizes([part.keys.shape[1] for part in parts], -1)
    outputs = []
    for weight, part in zip(weights, parts, strict=True):
        outputs.append(weight @ part.values.to(accum_dtype).transpose(1, 2))
    return sum(outputs[1:], outputs[0]).view(q.shape).to(q.dtype)
