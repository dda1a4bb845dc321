"""Window attention over tiles of queries. A tile reads only the keys that it sees, so short documents cost little."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from longcarry.kernels.softcap import cap
from longcarry.kernels.window_attention import WindowAttention

TILE = 256

Index = tuple[slice, slice, slice]


def _wide(x: Tensor) -> Tensor:
    """Heads before tokens, in fp32 or better."""
    return x.transpose(1, 2).to(torch.promote_types(x.dtype, torch.float32))


def _tiles(
    first: Tensor, carried: int, dtype: torch.dtype, fused: bool
) -> Iterator[tuple[Index, Index, Tensor | None]]:
    """Each tile's queries, its keys, and the bias that hides a key from a query: None where it is merely causal."""
    count, length = first.shape
    together = count if carried <= TILE // 2 else 1  # a short window leaves a row little to skip
    index = torch.arange(carried + length, device=first.device)
    for row in range(0, count, together):
        rows, done = slice(row, row + together), 0
        lows = first[rows].amin(0)
        for begin, end in [*(_openings(lows, carried) if fused and together == 1 else []), (length, length)]:
            for top, low in zip(range(done, begin, TILE), lows[done:begin:TILE].tolist(), strict=True):
                queries = slice(top, min(top + TILE, begin))
                keys = slice(low, carried + queries.stop)
                hidden = (index[keys] < first[rows, None, queries, None]) | (
                    index[keys] > index[carried:][queries, None]
                )
                bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
                yield (rows, slice(None), queries), (rows, slice(None), keys), bias
            if (done := end) > begin:
                yield (
                    (rows, slice(None), slice(begin, end)),
                    (rows, slice(None), slice(carried + begin, carried + end)),
                    None,
                )


def _openings(first: Tensor, carried: int) -> list[tuple[int, int]]:
    """From each start until the window slides or the document ends, where that is worth a call of its own."""
    keys, sizes = first.unique_consecutive(return_counts=True)
    ends = sizes.cumsum(0)
    wanted = (keys == carried + ends - sizes) & (sizes >= TILE // 4)
    return list(zip((ends - sizes)[wanted].tolist(), ends[wanted].tolist(), strict=True))


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    return x.unflatten(1, (k.shape[1], -1))


def _scores(q: Tensor, k: Tensor, softcap: float | None) -> Tensor:
    return cap(torch.einsum("bgrtd,bgsd->bgrts", _grouped(q * q.shape[-1] ** -0.5, k), k), softcap)


def _attend_tile(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, softcap: float | None, fused: bool
) -> tuple[Tensor, Tensor]:
    if fused:
        # The kernel behind scaled_dot_product_attention, which itself keeps the log-sum-exp back.
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, bias is None, attn_mask=bias)
    scores = _scores(q, k, softcap) + bias[:, None]
    weights = scores.softmax(-1)
    lse = scores.amax(-1) - weights.amax(-1).log()
    return torch.einsum("bgrts,bgsd->bgrtd", weights, v).flatten(1, 2), lse.flatten(1, 2)


def _tile_gradients(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None,
    bias: Any, softcap: float | None, fused: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    if fused:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return kernel(d_out, q, k, v, out, lse, 0.0, bias is None, attn_mask=bias)
    scores = _scores(q, k, softcap)
    weights = (scores + bias[:, None]).softmax(-1)
    shift = (d_out * out).sum(-1) - (0 if d_lse is None else d_lse)
    d_scores = torch.einsum("bgrtd,bgsd->bgrts", _grouped(d_out, k), v).sub_(_grouped(shift, k)[..., None])
    d_scores.mul_(weights).mul_(q.shape[-1] ** -0.5)
    if softcap is not None:
        d_scores.mul_(1 - (scores / softcap).square())
    return (
        torch.einsum("bgrts,bgsd->bgrtd", d_scores, k).flatten(1, 2),
        torch.einsum("bgrts,bgrtd->bgsd", d_scores, _grouped(q, k)),
        torch.einsum("bgrts,bgrtd->bgsd", weights, _grouped(d_out, k)),
    )


def _forward_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


@torch.library.custom_op("longcarry::window_attention", mutates_args=())
def attend(q: Tensor, k: Tensor, v: Tensor, first: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    out, lse = _forward_outputs(q)
    q, k, v = _wide(q), _wide(k).contiguous(), _wide(v).contiguous()
    fused = q.is_cpu and softcap is None
    for queries, keys, bias in _tiles(first, k.shape[2] - q.shape[2], q.dtype, fused):
        tile = _attend_tile(q[queries], k[keys], v[keys], bias, softcap, fused)
        out.transpose(1, 2)[queries], lse.transpose(1, 2)[queries] = tile
    return out, lse


def _backward_outputs(saved: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in saved[:3]]


@torch.library.custom_op("longcarry::window_attention_backward", mutates_args=())
def attend_backward(saved: list[Tensor], first: Tensor, d_lse: Tensor | None, softcap: float | None) -> list[Tensor]:
    q, k, v, out, lse, d_out = map(_wide, saved)
    k, v = k.contiguous(), v.contiguous()
    d_q, d_k, d_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    fused = q.is_cpu and softcap is None and d_lse is None
    for queries, keys, bias in _tiles(first, k.shape[2] - q.shape[2], q.dtype, fused):
        tile_d_lse = None if d_lse is None else _wide(d_lse)[queries]
        d_q[queries], tile_d_k, tile_d_v = _tile_gradients(
            q[queries], k[keys], v[keys], out[queries], lse[queries], d_out[queries], tile_d_lse, bias, softcap, fused
        )
        d_k[keys].add_(tile_d_k)
        d_v[keys].add_(tile_d_v)
    outputs = _backward_outputs(saved)
    return [output.copy_(grad.transpose(1, 2)) for output, grad in zip(outputs, (d_q, d_k, d_v), strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, first, ctx.softcap = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(q, k, v, *output, first)


def _backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    *saved, first = ctx.saved_tensors
    d_out = torch.zeros_like(saved[0]) if d_out is None else d_out
    return *attend_backward([*saved, d_out], first, d_lse, ctx.softcap), None, None


attend.register_fake(_forward_outputs)
attend_backward.register_fake(_backward_outputs)
attend.register_autograd(_backward, setup_context=_save)

# In a function, because copy.deepcopy of a model fails on a custom operator.
window_attention = WindowAttention(mask=lambda first, carried: first, attend=lambda *inputs: attend(*inputs))
