"""What a whole run of tokens adds to the sums. It keeps those that enter it unless a document starts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.common.select import zero_where
from longcarry.kernels.linear_attention.portable import feature_map


def added_sums(k: Tensor, v: Tensor, starts: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, G, d + 1, d]: the sums over the tokens of the last document."""
    document = starts.cumsum(1)
    has_ended = (document != document[:, -1:])[..., None, None]
    keys = zero_where(has_ended, feature_map(k.to(dtype)))
    values = F.pad(zero_where(has_ended, v.to(dtype)), (0, 1), value=1.0)
    return torch.einsum("btgv,btgk->bgvk", values, keys)
