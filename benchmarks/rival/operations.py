"""DSRN's and MoDA's operations, and the loss, on fla-core, Liger and plain PyTorch.

torch.compile cannot trace into fla-core, so each operation comes in pieces. A caller that joins the pieces in its own
body has a graph break only at the call into fla-core, and the arithmetic before and after it fuses with its neighbours.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.rival.packing import Packing
from longcarry.kernels.common.softcap import cap
from longcarry.kernels.linear_attention import EPS

FORGET = -1e4  # The logarithm of the gate at a document's start. chunk_hgrn has no other way to reset its state.
LOSS_TILE = 4096  # In tokens. By default, Liger would take 128 of 16,384 tokens at a time at Qwen2's vocabulary.


def scan_inputs(
    starts: Tensor,
    logits: Tensor,
    values: Tensor,
    bias: Tensor,
    surprise: Tensor | None = None,
    weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """What each token adds, and the logarithm of the share that it keeps."""
    logits = logits.float() + bias
    if surprise is not None and weight is not None:
        logits = logits + surprise[..., None] * weight
    log_keep = F.logsigmoid(-logits).masked_fill(starts[..., None], FORGET)
    return (logits.sigmoid() * values.float().tanh()).to(values.dtype), log_keep.to(values.dtype)


@torch.compiler.disable
def scan(add: Tensor, log_keep: Tensor) -> Tensor:
    from fla.ops.hgrn import chunk_hgrn

    return chunk_hgrn(add, log_keep)[0]


class LinearInputs(NamedTuple):
    q: Tensor  # [1, B × T, H, d], after φ
    k: Tensor  # repeated for each query head, as fla-core needs
    v: Tensor
    keys: Tensor  # [B, T, G × d], after φ, in fp32: for the normaliser
    log_keep: Tensor


def linear_inputs(q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> LinearInputs:
    def by_query_head(x: Tensor) -> Tensor:
        return x.to(v.dtype).repeat_interleave(q.shape[2] // x.shape[2], 2).flatten(0, 1)[None]

    queries = F.elu(q.float()) + 1
    keys = F.elu(k.float()) + 1
    flat = keys.flatten(2)
    log_keep = torch.zeros_like(flat).masked_fill(starts[..., None], FORGET)
    return LinearInputs(by_query_head(queries), by_query_head(keys), by_query_head(v), flat, log_keep)


@torch.compiler.disable
def stock_linear_attention(x: LinearInputs, packing: Packing) -> Tensor:
    """fla-core's own normalisation, which takes everything to fp32, and sums the keys once for each query head."""
    from fla.ops.linear_attn import chunk_linear_attn

    return chunk_linear_attn(x.q, x.k, x.v, scale=1.0, cu_seqlens=packing.offsets)[0]


@torch.compiler.disable
def linear_sums(x: LinearInputs, packing: Packing) -> tuple[Tensor, Tensor]:
    """The numerator, by the kernel under chunk_linear_attn but in the model's precision, and Σ φ(k) by a scan."""
    from fla.ops.simple_gla import chunk_simple_gla

    offsets = {"cu_seqlens": packing.offsets, "cu_seqlens_cpu": packing.host_offsets}
    return chunk_simple_gla(x.q, x.k, x.v, scale=1.0, **offsets)[0], scan(x.keys, x.log_keep)


def linear_output(x: LinearInputs, numerator: Tensor, key_sums: Tensor) -> Tensor:
    """Divide the numerator by the normaliser. The result is [B × T, H, d], in fp32."""
    key_sums = key_sums.flatten(0, 1).unflatten(1, (-1, 1, x.q.shape[-1]))
    normaliser = (x.q[0].unflatten(1, (key_sums.shape[1], -1)) * key_sums).sum(-1).flatten(1)
    return numerator[0] / (normaliser[..., None] + EPS)


def depth_attention(q: Tensor, k: Tensor, v: Tensor, softcap: float | None) -> Tensor:
    """Elementwise products and sums compile to a few kernels. einsum would make a tiny matrix product a token."""
    queries = q.unflatten(2, (k.shape[3], -1)).float()
    scores = (queries * k[..., None, :]).sum(-1) * q.shape[-1] ** -0.5
    weights = cap(scores, softcap).softmax(0)
    return (weights[..., None] * v[..., None, :]).sum(0).flatten(2, 3).to(q.dtype)


def loss(x: Tensor, weight: Tensor, targets: Tensor, tile: int = LOSS_TILE) -> Tensor:
    """The loss, summed over x [N, D]. With a `tile` of 0, Liger takes its default."""
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    budget = max(1, len(weight) * tile // x.numel())  # The size of a tile's logits, in multiples of x's size.
    options = {"reduction": "sum", "accum_dtype": torch.float32, "chunk_mem_const": budget}
    return liger_fused_linear_cross_entropy(x, weight, targets, **options)
