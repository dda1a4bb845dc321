"""Depth attention as its equation reads. The tests compare every back end with it."""

from torch import Tensor

from longcarry.kernels.common.reference import softmax_attention


def depth_attention(q: Tensor, kv: Tensor, softcap: float | None) -> Tensor:
    k, v = kv.unbind(3)
    out, _ = softmax_attention(q, k, v, softcap)
    return out
