"""Linear attention as a recurrence, one token at a time. The tests compare every back end with it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.linear_attention import EPS


def phi(x: Tensor) -> Tensor:
    """The feature map, which makes every product of a query and a key positive."""
    return F.elu(x) + 1


def linear_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    heads_per_group = q.shape[2] // k.shape[2]
    outs = []
    for t in range(q.shape[1]):
        value_and_one = F.pad(v[:, t], (0, 1), value=1)  # The 1 makes the normaliser, in the last row of the sums.
        previous = torch.where(starts[:, t, None, None, None], 0, sums)
        sums = previous + value_and_one[..., None] * phi(k[:, t, :, None])
        total = (sums.repeat_interleave(heads_per_group, 1) * phi(q[:, t, :, None])).sum(-1)
        outs.append(total[..., :-1] / (total[..., -1:] + EPS))
    return torch.stack(outs, 1).to(q.dtype), sums
