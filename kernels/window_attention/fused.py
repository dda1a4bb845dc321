"""Window attention on FlexAttention, which torch compiles to Triton. It has no backward pass on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from longcarry.kernels.common.compiling import compiled
from longcarry.kernels.common.softcap import cap
from longcarry.kernels.window_attention import WindowAttention

BLOCK = 128
# At this width, torch's own choice for an H100 spills 680 bytes a thread under our mask. This one spills none.
OPTIONS = {(torch.bfloat16, 64): {"fwd_BLOCK_N": 64, "fwd_num_warps": 8}}

# Uncompiled, flex_attention would build the dense scores.
compiled_flex_attention = compiled(flex_attention)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """[B, query blocks, key blocks] flags as Flex's counts and indices, shared by all heads."""
    blocks = blocks[:, None].int()
    return blocks.sum(-1, dtype=torch.int32), blocks.argsort(dim=-1, descending=True, stable=True).int()


def block_mask(first: Tensor, carried: int) -> BlockMask:
    """The tile lists, from each block's first and last query alone: no T × T mask, and no wait for the device."""
    length = first.shape[1]
    first = F.pad(first, (0, -length % BLOCK), value=carried + length).int()  # padding sees only padding
    own = torch.arange(carried, carried + first.shape[1], dtype=torch.int32, device=first.device)
    top, bottom = slice(0, None, BLOCK), slice(BLOCK - 1, None, BLOCK)
    left = torch.arange(0, carried + len(own), BLOCK, device=first.device)
    right = left + BLOCK - 1
    touched = (right >= first[:, top, None]) & (left <= own[bottom, None])
    full = (left >= first[:, bottom, None]) & (right <= own[top, None])

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[row, query]) & (key <= own[query])

    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full), *_listed(full), BLOCK, sees, seq_lengths=(len(own), carried + len(own))
    )


def attend(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, softcap: float | None) -> tuple[Tensor, Tensor]:
    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap(score, softcap)

    length = q.shape[1]
    if padding := -length % BLOCK:  # short chunks so share one compiled kernel
        q, k, v = (F.pad(x, (0, 0, 0, 0, 0, padding)) for x in (q, k, v))
    flex: Any = flex_attention if torch.compiler.is_compiling() else compiled_flex_attention
    out, aux = flex(
        *(x.transpose(1, 2) for x in (q, k, v)),
        score_mod=None if softcap is None else capped,
        block_mask=mask,
        enable_gqa=True,
        kernel_options=OPTIONS.get((q.dtype, q.shape[3])),
        return_aux=AuxRequest(lse=True),
    )
    return out.transpose(1, 2)[:, :length], aux.lse.transpose(1, 2)[:, :length]


window_attention = WindowAttention(block_mask, attend)
