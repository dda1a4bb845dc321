from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.common.recurrence import recurrence
from longcarry.kernels.common.select import zero_where
from longcarry.kernels.linear_attention import EPS


def _phi(x: Tensor) -> Tensor:
    # elu(x) + 1 would cancel to 0 for very negative x.
    return x.clamp(max=0).exp_().add_(x.relu())


class _Phi(torch.autograd.Function):
    """Its slope is min(φ, 1). Autograd's own goes through `where`, which is slow on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(phi := _phi(x))
        return phi

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0].clamp(max=1).mul_(grad)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Products have tokens as their columns: with d + 1 columns, a CPU would take twice as long."""
    rows, length, heads, width = q.shape
    groups, tile = k.shape[2], min(32 if width <= 32 else 64, length)
    padding, phi = -length % tile, _Phi.apply if torch.is_grad_enabled() else _phi

    def tiled(x: Tensor) -> Tensor:
        """[B, T, G × n, d] to [B, tiles, G, n × tile, d]. Padding has φ = 0, so it adds nothing."""
        x = F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x
        return x.unflatten(2, (groups, -1)).unflatten(1, (-1, tile)).permute(0, 1, 3, 4, 2, 5).flatten(3, 4)

    queries, keys = (tiled(phi(x.to(sums.dtype))).contiguous() for x in (q, k))
    values = F.pad(tiled(v.to(sums.dtype)), (0, 1), value=1.0).mT  # the ones make the normaliser
    of_key = F.pad(starts, (0, padding)).view(rows, -1, 1, tile, 1).cumsum(3)  # 0: a document begun before this tile
    of_query, last = of_key.mT.repeat(1, 1, 1, 1, heads // groups), of_key[..., -1:, :]

    ended = of_key != last
    added = zero_where(ended, values.mT).mT @ zero_where(ended, keys)
    before = recurrence((last == 0).to(sums.dtype), added, sums)

    unseen = ~(of_key == of_key.mT).triu().repeat(1, 1, 1, 1, heads // groups)
    carried = zero_where(of_key[..., :1, :] != 0, before[:, :-1]) @ queries.mT
    total = values @ zero_where(unseen, keys @ queries.mT) + zero_where(of_query != 0, carried)
    numerator, normaliser = total.split([width, 1], -2)
    out = (numerator * (1 / (normaliser + EPS))).unflatten(4, (-1, tile)).permute(0, 1, 5, 2, 4, 3)
    out = out.reshape(rows, -1, heads, width)
    return (out[:, :length] if padding else out).to(q.dtype), before[:, -1].clone(memory_format=torch.contiguous_format)
