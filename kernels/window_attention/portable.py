"""Window attention over tiles of queries. A tile reads only the keys that it sees, so short documents cost little.

A tile's scores are laid out keys by queries, stay in a CPU's cache, and change in place. They are in base 2, as exp2
takes half the time of exp.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from longcarry.kernels.window_attention.operator import (
    LOG2_E,
    as_operator,
    backward_outputs,
    forward_outputs,
    score_scale,
)

TILE = 128


class Tile(NamedTuple):
    queries: tuple[slice, slice]  # into what `_by_group` returns
    keys: tuple[slice, slice]
    biases: list[tuple[slice, Tensor]]  # those of the keys that some query does not see, and -inf where it does not

    def hide(self, scores: Tensor) -> Tensor:
        for keys, bias in self.biases:
            scores[:, keys].add_(bias)
        return scores


def _tiles(first: Tensor, q: Tensor, k: Tensor) -> Iterator[Tile]:
    (count, length, heads, _), (carried, groups) = q.shape, (k.shape[1] - q.shape[1], k.shape[2])
    members, dtype = heads // groups, torch.promote_types(q.dtype, torch.float32)
    together = count if carried <= TILE else 1  # a short window leaves a row little to skip
    size = min(length, TILE // 2 if carried <= TILE or members > 1 else TILE)
    index, zero = torch.arange(carried + length, device=q.device)[:, None], q.new_zeros((), dtype=dtype)
    later = zero.masked_fill(index[:size] > index[:size].T, -torch.inf).repeat_interleave(members, 1)
    for row in range(0, count, together):
        rows = slice(row * groups, (row + together) * groups)
        firsts = first[row : row + together].repeat_interleave(members, 1)[:, None]
        if together > 1:
            firsts = firsts.repeat_interleave(groups, 0)
        lows, highs = (bound.tolist() for bound in first[row : row + together].aminmax(dim=0))
        for begin in range(0, length, size):
            end = min(begin + size, length)
            queries, low, high = slice(begin * members, end * members), lows[begin], highs[end - 1]
            biases = [(slice(begin - end, None), later[: end - begin, : (end - begin) * members])]
            if high > low:
                early = index[low:high] < firsts[..., queries]
                biases.append((slice(high - low), torch.where(early, -torch.inf, zero)))
            yield Tile((rows, queries), (rows, slice(low, carried + end)), biases)


def _by_group(x: Tensor, groups: int, last: Tensor | float | None = None) -> Tensor:
    """[B, T, H, d] as [B × G, T × H / G, d], in fp32 or better, so that the heads that share keys share a product.

    `last` becomes one more column. Against a column of ones, it is added to a product at no cost.
    """
    source, width = x.unflatten(2, (groups, -1)).transpose(1, 2), x.shape[3]
    out = x.new_empty(*source.shape[:4], width + (last is not None), dtype=torch.promote_types(x.dtype, torch.float32))
    out[..., :width] = source
    if last is not None:
        out[..., width] = last.unflatten(2, (groups, -1)).transpose(1, 2) if isinstance(last, Tensor) else last
    return out.flatten(2, 3).flatten(0, 1)


def _fill(output: Tensor, grouped: Tensor, factor: Tensor | float) -> None:
    """The way back."""
    target = output.unflatten(2, (len(grouped) // len(output), -1)).transpose(1, 2)
    if isinstance(factor, Tensor):
        factor = factor.view(*target.shape[:4], 1)
    torch.mul(grouped.view(target.shape), factor, out=target)


def _room(tiles: list[Tile], keys: Tensor, queries: Tensor) -> Tensor:
    """For any tile's scores. They all take the same memory, which so stays in the cache."""
    return keys.new_empty(max(keys[tile.keys].shape[:2].numel() for tile in tiles) * queries[tiles[0].queries].shape[1])


def _products(keys: Tensor, queries: Tensor, room: Tensor) -> Tensor:
    return torch.bmm(keys, queries.mT, out=room.resize_(*keys.shape[:2], queries.shape[1]))


def _forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    queries, keys, values = (_by_group(x, k.shape[2]) for x in (q, k, v))
    queries *= score_scale(q.shape[3], softcap)
    tops, totals = queries.new_empty(2, *queries.shape[:2], 1)
    tiles = list(_tiles(first, q, k))
    room = _room(tiles, keys, queries)
    for tile in tiles:
        scores = _products(keys[tile.keys], queries[tile.queries], room)
        if softcap is not None:
            scores.tanh_().mul_(softcap * LOG2_E)
        top = tile.hide(scores).amax(1, keepdim=True)
        tops[tile.queries], totals[tile.queries] = top.mT, scores.sub_(top).exp2_().sum(1)[..., None]
        queries[tile.queries] = torch.bmm(values[tile.keys].mT, scores).mT  # they have served
    out, lse = forward_outputs(q)
    _fill(out, queries, 1 / totals)
    _fill(lse[..., None], tops + totals.log2(), 1 / LOG2_E)
    return out, lse


def _backward(given: list[Tensor], first: Tensor, softcap: float | None) -> list[Tensor]:
    q, k, v, d_out, lse, shift = given
    (groups, width), scale = k.shape[2:], score_scale(k.shape[3], softcap)
    keys, values, grads = _by_group(k, groups, 1.0), _by_group(v, groups, 1.0), _by_group(d_out, groups, shift)
    queries = _by_group(q, groups, -LOG2_E * lse)
    queries[..., :width] *= scale
    d_keys, d_values = keys.new_zeros(2, *keys.shape[:2], width)
    tiles = list(_tiles(first, q, k))
    rooms = [_room(tiles, keys, queries) for _ in range(2)]
    for tile in tiles:
        its_queries, its_keys, its_grads = queries[tile.queries], keys[tile.keys], grads[tile.queries]
        d_scores = _products(values[tile.keys], its_grads, rooms[0])
        if softcap is None:
            weights = _products(its_keys, its_queries, rooms[1])
        else:
            weights = _products(its_keys[..., :width], its_queries[..., :width], rooms[1]).tanh_()
            torch.ops.aten.tanh_backward(d_scores, weights, grad_input=d_scores)
            torch.add(its_queries[:, None, :, width].contiguous(), weights, alpha=softcap * LOG2_E, out=weights)
        d_scores.mul_(tile.hide(weights).exp2_())
        d_values[tile.keys].add_(torch.bmm(weights, its_grads[..., :width]))
        d_keys[tile.keys].add_(torch.bmm(d_scores, its_queries[..., :width]))
        its_grads[..., :width] = torch.bmm(its_keys[..., :width].mT, d_scores).mT  # they have served
    d_q, d_k, d_v = outputs = backward_outputs(given)
    _fill(d_q, grads[..., :width], width**-0.5)
    _fill(d_k, d_keys, width**-0.5 / scale)
    _fill(d_v, d_values, 1.0)
    return outputs


window_attention = as_operator("window_attention", _forward, _backward)
