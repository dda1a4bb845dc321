"""Linear attention in PyTorch, in chunkwise form.

Within a tile of tokens it is masked attention. Earlier tiles reach a query through the sums that enter its tile. The
products have tokens as their columns, because with d + 1 columns a CPU would take twice as long.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.common.recurrence import recurrence
from longcarry.kernels.common.select import zero_where
from longcarry.kernels.linear_attention import EPS


def _phi(x: Tensor) -> Tensor:
    """The feature map elu(x) + 1, computed without that sum, which would cancel to 0 for a very negative x."""
    return x.clamp(max=0).exp_().add_(x.relu())


class _Phi(torch.autograd.Function):
    """φ with its derivative, min(φ, 1). Autograd's own derivative goes through `where`, which is slow on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        phi = _phi(x)
        ctx.save_for_backward(phi)
        return phi

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (phi,) = ctx.saved_tensors
        return phi.clamp(max=1).mul_(grad)


def feature_map(x: Tensor) -> Tensor:
    return _Phi.apply(x) if torch.is_grad_enabled() else _phi(x)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    rows, length, heads, head_dim = q.shape
    groups = k.shape[2]
    heads_per_group = heads // groups
    accum_dtype = sums.dtype
    tile = min(32 if head_dim <= 32 else 64, length)
    padding = -length % tile

    def tiled(x: Tensor) -> Tensor:
        """Reshape [B, T, G × n, d] to [B, tiles, G, n × tile, d]. A padding key is zero, so it adds nothing."""
        if padding:
            x = F.pad(x, (0, 0, 0, 0, 0, padding))
        return x.unflatten(2, (groups, -1)).unflatten(1, (-1, tile)).permute(0, 1, 3, 4, 2, 5).flatten(3, 4)

    queries = tiled(feature_map(q.to(accum_dtype))).contiguous()
    keys = tiled(feature_map(k.to(accum_dtype))).contiguous()
    values = F.pad(tiled(v.to(accum_dtype)), (0, 1), value=1.0).mT  # The added ones make the normaliser.

    # Documents are numbered within each tile. Document 0 is the one that began before the tile.
    key_document = F.pad(starts, (0, padding)).view(rows, -1, 1, tile, 1).cumsum(3)
    query_document = key_document.mT.repeat(1, 1, 1, 1, heads_per_group)
    first_document = key_document[..., :1, :]
    last_document = key_document[..., -1:, :]

    # Only a tile's last document adds to the sums that leave it, and a start in the tile drops the sums that entered.
    ended = key_document != last_document
    added = zero_where(ended, values.mT).mT @ zero_where(ended, keys)
    kept = (last_document == 0).to(accum_dtype)
    all_sums = recurrence(kept, added, sums)

    hidden = ~(key_document == key_document.mT).triu().repeat(1, 1, 1, 1, heads_per_group)
    from_earlier_tiles = zero_where(first_document != 0, all_sums[:, :-1]) @ queries.mT
    from_this_tile = values @ zero_where(hidden, keys @ queries.mT)
    total = from_this_tile + zero_where(query_document != 0, from_earlier_tiles)
    numerator, normaliser = total.split([head_dim, 1], -2)
    out = numerator * (1 / (normaliser + EPS))

    out = out.unflatten(4, (-1, tile)).permute(0, 1, 5, 2, 4, 3).reshape(rows, -1, heads, head_dim)
    if padding:
        out = out[:, :length]
    # The last sums are copied, because a view of them would keep those of all tiles in memory.
    return out.to(q.dtype), all_sums[:, -1].clone(memory_format=torch.contiguous_format)
