"""torch's ways to attend within a window and a document. q is [B, T, H, d], and k and v are [B, T, G, d]."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from benchmarks.rival.packing import Packing
from longcarry.kernels.common.softcap import cap

# varlen_attn has this option only in releases after torch 2.11.
GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class Attention(NamedTuple):
    name: str
    mask: Callable[[Packing, int], Any]  # It is called once, for all layers.
    attend: Callable[[Tensor, Tensor, Tensor, Any, float | None], Tensor]


def _mask(create: Callable[..., Any], packing: Packing, window: int) -> Any:
    rows, length = packing.position.shape
    reach = packing.position.clamp(max=window - 1).int()  # How far back each query sees.

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key <= reach[row, query])

    return create(sees, rows, None, length, length, device=reach.device)


def _flex(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, softcap: float | None) -> Tensor:
    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap(score, softcap)

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return flex_attention(q, k, v, None if softcap is None else capped, mask, enable_gqa=True).transpose(1, 2)


def _offsets(packing: Packing, window: int) -> tuple[Tensor, int, int]:
    longest = int(packing.host_offsets.diff().max())
    return packing.offsets.int(), longest, window


def _varlen(q: Tensor, k: Tensor, v: Tensor, mask: tuple[Tensor, int, int], softcap: None) -> Tensor:
    offsets, longest, window = mask
    flat = [x.flatten(0, 1).contiguous() for x in (q, k, v)]
    reach = -1 if longest <= window else window - 1  # -1 selects the plain causal kernel, which is faster.
    return varlen_attn(*flat, offsets, offsets, longest, longest, window_size=(reach, 0), **GROUPED).view(q.shape)


def _dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, softcap: float | None) -> Tensor:
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    if softcap is None:
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
    scores = cap(q @ k.mT * q.shape[-1] ** -0.5, softcap).masked_fill(~mask, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2)


FLEX = Attention("FlexAttention", partial(_mask, torch.compile(create_block_mask, dynamic=False)), _flex)
VARLEN = Attention("varlen_attn", _offsets, _varlen)
DENSE = Attention("SDPA, dense mask", partial(_mask, create_mask), _dense)


def choices(device: str, softcap: float | None) -> list[Attention]:
    """A CPU has neither varlen_attn nor FlexAttention's backward pass, and varlen_attn has no soft cap."""
    if device == "cpu":
        return [DENSE]
    return [FLEX] if softcap else [VARLEN, FLEX]
