import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.linear_attention import EPS
from longcarry.kernels.recurrence import recurrence

TILE = 64


def _phi(x: Tensor) -> Tensor:
    # elu(x) + 1 would cancel to 0 for very negative x.
    negative = x.clamp(max=0)
    return negative.exp() + (x - negative)


def linear_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    rows, length, heads, width = q.shape
    groups, tile = k.shape[2], min(TILE, length)
    padding = -length % tile

    def tiled(x: Tensor) -> Tensor:
        """[B, T, G × n, width] to [B, tiles, G, n, tile, width]. Padding has φ = 0, so it adds nothing."""
        x = F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x
        return x.unflatten(2, (groups, -1)).unflatten(1, (-1, tile)).permute(0, 1, 3, 4, 2, 5).contiguous()

    queries = tiled(_phi(q.to(sums.dtype))).flatten(3, 4)
    keys = tiled(_phi(k.to(sums.dtype)))[:, :, :, 0]
    values = tiled(F.pad(v.to(sums.dtype), (0, 1), value=1.0))[:, :, :, 0]  # the ones make the normaliser
    document = F.pad(starts, (0, padding)).view(rows, -1, 1, tile, 1).cumsum(3)  # 0: begun before this tile
    last = document[..., -1:, :]

    ended = document != last
    added = values.masked_fill(ended, 0).mT @ keys.masked_fill(ended, 0)
    before = recurrence((last == 0).to(sums.dtype), added, sums)

    by_head = (heads // groups, tile)
    unseen = ~(document == document.mT).tril()
    weights = (queries @ keys.mT).unflatten(3, by_head).masked_fill(unseen[:, :, None], 0)
    carried = (queries @ before[:, :-1].masked_fill(document[..., :1, :] != 0, 0).mT).unflatten(3, by_head)
    total = (weights.flatten(3, 4) @ values).unflatten(3, by_head) + carried.masked_fill(document[:, :, None] != 0, 0)
    numerator, normaliser = total.split([width, 1], -1)
    out = (numerator / (normaliser + EPS)).permute(0, 1, 4, 2, 3, 5).reshape(rows, -1, heads, width)
    return out[:, :length].to(q.dtype), before[:, -1].clone(memory_format=torch.contiguous_format)
