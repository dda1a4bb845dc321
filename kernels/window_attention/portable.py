"""Window attention in PyTorch, over tiles of queries.

A tile reads only the keys that its queries see, so short documents cost little. Its scores are laid out as
[keys, queries] and are changed in place, so that they stay in a CPU's cache. They are in base 2, because exp2 takes
half the time of exp.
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

TILE = 128  # The most tokens in a tile.


class Tile(NamedTuple):
    """Some queries and the keys that they see, as indices into tensors that `_group` returns."""

    queries: tuple[slice, slice]
    keys: tuple[slice, slice]
    # For each range of keys that not all of the queries see, a bias that is -inf where a query must not see a key.
    biases: list[tuple[slice, Tensor]]

    def mask(self, scores: Tensor) -> None:
        for keys, bias in self.biases:
            scores[:, keys].add_(bias)


def _tiles(first: Tensor, q: Tensor, k: Tensor) -> Iterator[Tile]:
    rows, length, heads, _ = q.shape
    groups = k.shape[2]
    heads_per_group = heads // groups
    carried = k.shape[1] - length
    # Under a short window a row has few keys to skip, so it is faster to take all rows in one product.
    short_window = carried <= TILE
    rows_at_once = rows if short_window else 1
    tile_size = min(length, TILE // 2 if short_window or heads_per_group > 1 else TILE)

    key_index = torch.arange(carried + length, device=q.device)[:, None]
    zero = q.new_zeros((), dtype=torch.promote_types(q.dtype, torch.float32))
    is_later = key_index[:tile_size] > key_index[:tile_size].T
    causal_bias = zero.masked_fill(is_later, -torch.inf).repeat_interleave(heads_per_group, 1)

    for row in range(0, rows, rows_at_once):
        batch = slice(row * groups, (row + rows_at_once) * groups)
        first_of_token = first[row : row + rows_at_once]
        first_of_query = first_of_token.repeat_interleave(heads_per_group, 1)[:, None]
        if rows_at_once > 1:
            first_of_query = first_of_query.repeat_interleave(groups, 0)
        lows, highs = (bound.tolist() for bound in first_of_token.aminmax(dim=0))
        for begin in range(0, length, tile_size):
            end = min(begin + tile_size, length)
            count = end - begin
            queries = slice(begin * heads_per_group, end * heads_per_group)
            low = lows[begin]  # No query of the tile sees a key before this one.
            high = highs[end - 1]  # No query's range begins after this key.
            biases = [(slice(-count, None), causal_bias[:count, : count * heads_per_group])]
            if high > low:
                too_early = key_index[low:high] < first_of_query[..., queries]
                biases.append((slice(high - low), torch.where(too_early, -torch.inf, zero)))
            yield Tile((batch, queries), (batch, slice(low, carried + end)), biases)


def _group(x: Tensor, groups: int, extra_column: Tensor | float | None = None) -> Tensor:
    """Copy [B, T, H, d] to [B × G, T × H / G, d], in fp32 or better, so that heads that share keys share a product.

    `extra_column` is appended to each vector. If the other operand has a column of ones there, a matrix product adds
    it to every score at no further cost.
    """
    head_dim = x.shape[3]
    by_group = x.unflatten(2, (groups, -1)).transpose(1, 2)
    columns = head_dim if extra_column is None else head_dim + 1
    accum_dtype = torch.promote_types(x.dtype, torch.float32)
    out = x.new_empty(*by_group.shape[:4], columns, dtype=accum_dtype)
    out[..., :head_dim] = by_group
    if isinstance(extra_column, Tensor):
        out[..., head_dim] = extra_column.unflatten(2, (groups, -1)).transpose(1, 2)
    elif extra_column is not None:
        out[..., head_dim] = extra_column
    return out.flatten(2, 3).flatten(0, 1)


def _ungroup_into(output: Tensor, grouped: Tensor, factor: Tensor | float) -> None:
    """Undo `_group`: write `grouped` × `factor` into `output`, which is [B, T, H, d]."""
    groups = len(grouped) // len(output)
    target = output.unflatten(2, (groups, -1)).transpose(1, 2)
    if isinstance(factor, Tensor):
        factor = factor.view(*target.shape[:4], 1)
    torch.mul(grouped.view(target.shape), factor, out=target)


def _score_buffer(tiles: list[Tile], keys: Tensor, queries: Tensor) -> Tensor:
    """Memory that can hold any tile's scores. All tiles reuse it, so it stays in the cache."""
    most_keys = max(keys[tile.keys].shape[:2].numel() for tile in tiles)
    most_queries = queries[tiles[0].queries].shape[1]
    return keys.new_empty(most_keys * most_queries)


def _products(keys: Tensor, queries: Tensor, buffer: Tensor) -> Tensor:
    """keys @ queriesᵀ, in `buffer`."""
    buffer.resize_(*keys.shape[:2], queries.shape[1])
    return torch.bmm(keys, queries.mT, out=buffer)


def _forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    groups, head_dim = k.shape[2:]
    queries = _group(q, groups)
    keys = _group(k, groups)
    values = _group(v, groups)
    queries *= score_scale(head_dim, softcap)
    weighted_values = queries  # A tile's result overwrites its queries, which are no longer needed by then.
    max_scores, sum_exp = queries.new_empty(2, *queries.shape[:2], 1)
    tiles = list(_tiles(first, q, k))
    buffer = _score_buffer(tiles, keys, queries)
    for tile in tiles:
        scores = _products(keys[tile.keys], queries[tile.queries], buffer)
        if softcap is not None:
            scores.tanh_().mul_(softcap * LOG2_E)
        tile.mask(scores)
        max_score = scores.amax(1, keepdim=True)
        weights = scores.sub_(max_score).exp2_()
        max_scores[tile.queries] = max_score.mT
        sum_exp[tile.queries] = weights.sum(1)[..., None]
        weighted_values[tile.queries] = torch.bmm(values[tile.keys].mT, weights).mT
    out, lse = forward_outputs(q)
    _ungroup_into(out, weighted_values, 1 / sum_exp)
    _ungroup_into(lse[..., None], max_scores + sum_exp.log2(), 1 / LOG2_E)
    return out, lse


def _backward(tensors: list[Tensor], first: Tensor, softcap: float | None) -> list[Tensor]:
    """As in FlashAttention, each tile's attention weights are recomputed from the log-sum-exp."""
    q, k, v, d_out, lse, shift = tensors
    groups, head_dim = k.shape[2:]
    scale = score_scale(head_dim, softcap)
    # With these extra columns, keys @ queriesᵀ is score - lse, and values @ gradsᵀ is d_out·v + shift.
    keys = _group(k, groups, 1.0)
    values = _group(v, groups, 1.0)
    grads = _group(d_out, groups, shift)
    queries = _group(q, groups, -LOG2_E * lse)
    queries[..., :head_dim] *= scale
    d_queries = grads[..., :head_dim]  # A tile's result overwrites its part of `grads`, once that has been used.
    d_keys, d_values = keys.new_zeros(2, *keys.shape[:2], head_dim)
    tiles = list(_tiles(first, q, k))
    d_score_buffer = _score_buffer(tiles, keys, queries)
    weight_buffer = _score_buffer(tiles, keys, queries)
    for tile in tiles:
        tile_queries = queries[tile.queries]
        tile_keys = keys[tile.keys]
        tile_grads = grads[tile.queries]
        d_scores = _products(values[tile.keys], tile_grads, d_score_buffer)
        if softcap is None:
            log_weights = _products(tile_keys, tile_queries, weight_buffer)
        else:
            # The cap comes between the product and the subtraction of the log-sum-exp, so these are separate steps.
            squashed = _products(tile_keys[..., :head_dim], tile_queries[..., :head_dim], weight_buffer).tanh_()
            torch.ops.aten.tanh_backward(d_scores, squashed, grad_input=d_scores)
            minus_lse = tile_queries[:, None, :, head_dim].contiguous()
            log_weights = torch.add(minus_lse, squashed, alpha=softcap * LOG2_E, out=squashed)
        tile.mask(log_weights)
        weights = log_weights.exp2_()
        d_scores.mul_(weights)
        d_values[tile.keys].add_(torch.bmm(weights, tile_grads[..., :head_dim]))
        d_keys[tile.keys].add_(torch.bmm(d_scores, tile_queries[..., :head_dim]))
        d_queries[tile.queries] = torch.bmm(tile_keys[..., :head_dim].mT, d_scores).mT
    d_q, d_k, d_v = backward_outputs(tensors)
    _ungroup_into(d_q, d_queries, head_dim**-0.5)
    _ungroup_into(d_k, d_keys, head_dim**-0.5 / scale)  # The queries in its products were scaled already.
    _ungroup_into(d_v, d_values, 1.0)
    return [d_q, d_k, d_v]


window_attention = as_operator("window_attention", _forward, _backward)
