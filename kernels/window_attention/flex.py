"""Window attention on FlexAttention, which torch compiles to Triton. It has no backward pass on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from longcarry.kernels.common.compiling import compiled
from longcarry.kernels.common.softcap import cap
from longcarry.kernels.window_attention import WindowAttention

BLOCK = 128  # The queries, and the keys, in a block of the mask.
# Kernel options by dtype and head size. For these, torch's own choice on an H100 spills 680 bytes a thread under our
# mask, and ours spills none.
OPTIONS = {(torch.bfloat16, 64): {"fwd_BLOCK_N": 64, "fwd_num_warps": 8}}

# Without compilation, flex_attention would build the dense matrix of scores.
compiled_flex_attention = compiled(flex_attention)


def _counts_and_indices(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Turn flags [B, query blocks, key blocks] into the lists of blocks that FlexAttention takes, for all heads."""
    blocks = blocks[:, None].int()
    counts = blocks.sum(-1, dtype=torch.int32)
    indices = blocks.argsort(dim=-1, descending=True, stable=True).int()
    return counts, indices


def block_mask(first: Tensor, carried: int) -> BlockMask:
    """FlexAttention's mask, from only the first and the last query of each block.

    Unlike `create_block_mask`, this builds no T × T mask, and the host does not wait for the device.
    """
    length = first.shape[1]
    first = F.pad(first, (0, -length % BLOCK), value=carried + length).int()  # A padding query sees only padding keys.
    query_count = first.shape[1]
    key_count = carried + query_count
    last = torch.arange(carried, key_count, dtype=torch.int32, device=first.device)  # Each query's own key.

    # A block has a top and a bottom query, and a left and a right key.
    top = slice(0, None, BLOCK)
    bottom = slice(BLOCK - 1, None, BLOCK)
    left = torch.arange(0, key_count, BLOCK, device=first.device)
    right = left + BLOCK - 1
    touched = (right >= first[:, top, None]) & (left <= last[bottom, None])
    full = (left >= first[:, bottom, None]) & (right <= last[top, None])
    partial = touched & ~full

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[row, query]) & (key <= last[query])

    return BlockMask.from_kv_blocks(
        *_counts_and_indices(partial), *_counts_and_indices(full), BLOCK, sees, seq_lengths=(query_count, key_count)
    )


def attend(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, softcap: float | None) -> tuple[Tensor, Tensor]:
    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap(score, softcap)

    length = q.shape[1]
    padding = -length % BLOCK
    if padding:  # Padding lets short chunks of different lengths share one compiled kernel.
        q, k, v = (F.pad(x, (0, 0, 0, 0, 0, padding)) for x in (q, k, v))
    flex: Any = flex_attention if torch.compiler.is_compiling() else compiled_flex_attention
    out, aux = flex(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        score_mod=None if softcap is None else capped,
        block_mask=mask,
        enable_gqa=True,
        kernel_options=OPTIONS.get((q.dtype, q.shape[3])),
        return_aux=AuxRequest(lse=True),
    )
    return out.transpose(1, 2)[:, :length], aux.lse.transpose(1, 2)[:, :length]


window_attention = WindowAttention(block_mask, attend)
