"""The matrix products inside Triton kernels, which cannot be seen from outside. A kernel with `tl.dot` needs a row.

A row is a function of the launch, whose attributes are the kernel's arguments by name. A `TensorDescriptor` appears as
the tensor that it describes.
"""

from collections.abc import Callable
from types import SimpleNamespace as Launch
from typing import NamedTuple

import torch


class Products(NamedTuple):
    flops: float
    dtype: torch.dtype  # of the operands, which decides the rate


class Attention(NamedTuple):
    flops_per_key: float  # The bill multiplies it by the mean number of keys that a query attends to.


# Softmax attention's flops for each key and each element of q. The backward pass has five products in all, however
# many kernels share them and whatever those compute twice.
FORWARD = 4
BACKWARD = 10


def _depth(a: Launch, dots: int) -> Products:
    """Each program has so many products of whole blocks, padding included."""
    programs = a.q.numel() // (a.R * a.D)
    return Products(2 * dots * programs * a.BLOCK_L * a.BLOCK_R * a.BLOCK_D, a.q.dtype)


def _linear(a: Launch, with_sums: int, within_tile: int) -> Products:
    """For each key vector, so many products with the D × D sums, and so many with the tile's other tokens."""
    return Products(2 * a.k.numel() * (with_sums * a.BLOCK + within_tile * a.TILE), a.k.dtype)


def _fla(a: Launch, vectors: torch.Tensor, with_sums: int, within_tile: int) -> Products:
    """The same in fla-core, which is given a key for each query head. Our keys and values are equally wide."""
    return Products(2 * vectors.numel() * (with_sums * a.V + within_tile * a.BT), vectors.dtype)


FORMULAS: dict[str, Callable[[Launch], Products | Attention]] = {
    # kernels/depth_attention
    "depth_forward": lambda a: _depth(a, 2),
    "depth_backward": lambda a: _depth(a, 5),
    # kernels/linear_attention
    "tile_sums": lambda a: _linear(a, 1, 0),
    "tile_outputs": lambda a: _linear(a, a.R, 2 * a.R),
    "denominator_gradients": lambda a: _linear(a, a.R, 2 * a.R),
    "query_gradients": lambda a: _linear(a, 2 * a.R, 2 * a.R),
    "key_value_gradients": lambda a: _linear(a, 2, 4 * a.R),
    # kernels/mlp
    "swiglu_forward": lambda a: Products(2 * a.N * a.D * 2 * a.INNER, a.x.dtype),
    "swiglu_backward": lambda a: Products(2 * a.N * a.D * a.INNER, a.d_out.dtype),
    # kernels/window_attention
    "window_forward": lambda a: Attention(FORWARD * a.q.numel()),
    "window_query_gradients": lambda a: Attention(0.4 * BACKWARD * a.q.numel()),
    "window_key_value_gradients": lambda a: Attention(0.6 * BACKWARD * a.q.numel()),
    # FlexAttention, as Inductor generates it
    "flex_attention": lambda a: Attention(FORWARD * a.arg_Q.numel()),
    "flex_attention_backward": lambda a: Attention(BACKWARD * a.arg_Q.numel()),
    # fla-core, for the rival
    "chunk_fwd_kernel_h": lambda a: _fla(a, a.k, 1, 0),
    "chunk_fwd_kernel_o": lambda a: _fla(a, a.q, 1, 2),
    "chunk_bwd_kernel_dh": lambda a: _fla(a, a.q, 1, 0),
    "chunk_bwd_kernel_dqkwg": lambda a: _fla(a, a.q, 2, 3),
    "chunk_bwd_kernel_dv": lambda a: _fla(a, a.q, 1, 2),
}

# A tensor argument is taken to be either read or written. These are both, so they count twice.
REWRITTEN: dict[str, Callable[[Launch], list[torch.Tensor]]] = {
    "cross_entropy": lambda a: [a.logits] if a.WITH_GRADIENT else [],
    "liger_cross_entropy_kernel": lambda a: [a.X_ptr] if a.HAS_GRADIENTS else [],
}
