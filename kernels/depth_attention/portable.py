import torch
from torch import Tensor

from longcarry.kernels.softcap import cap


def depth_attention(q: Tensor, k: Tensor, v: Tensor, softcap: float | None) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    queries = q.unflatten(2, (k.shape[3], -1)).to(wide)
    scores = torch.einsum("btgrd,lbtgd->lbtgr", queries, k.to(wide)) * q.shape[-1] ** -0.5
    weights = cap(scores, softcap).softmax(0)
    return torch.einsum("lbtgr,lbtgd->btgrd", weights, v.to(wide)).flatten(2, 3).to(q.dtype)
