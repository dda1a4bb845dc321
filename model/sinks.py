"""Attention sinks: a document's first tokens, which stay visible after they have left the window."""

import torch
from torch import Tensor

from longcarry.kernels.common.softcap import cap
from longcarry.model.positions import Positions
from longcarry.model.ring import Relayed, Ring, all_or_nothing


def gather_sinks(carried: Tensor, new: Tensor, positions: Positions) -> tuple[Tensor, Tensor]:
    """Each token's sinks [B, T, sinks, G, d], zero where they are yet to come, and the sinks to carry on."""
    count = carried.shape[1]
    length = new.shape[1]
    sink = torch.arange(count, device=new.device)
    document_start = torch.arange(length, device=new.device) - positions.position  # negative in an earlier chunk
    in_chunk = document_start[..., None] + sink
    index = torch.where(in_chunk < 0, sink, count + in_chunk.clamp(max=length - 1))
    index = index.flatten(1)[..., None, None].expand(-1, -1, *new.shape[2:])
    # In fp32, because a sink's gradient is a sum over a whole document.
    candidates = torch.cat([carried, new], 1).to(positions.rotation.cos.dtype)
    sinks = candidates.gather(1, index).unflatten(1, (-1, count))
    is_yet_to_come = sink > positions.position[..., None]
    sinks = sinks.masked_fill(is_yet_to_come[..., None, None], 0)
    return sinks, sinks[:, -1].to(new.dtype, copy=True, memory_format=torch.contiguous_format)


def relay_sinks(ring: Ring, carried: Tensor, new: Tensor, positions: Positions) -> Relayed:
    """A piece keeps the sinks of its last document that came before it, and adds those that lie in it."""
    length = new.shape[1]
    document_start = length - 1 - positions.position[:, -1:]
    in_piece = (document_start + torch.arange(carried.shape[1], device=new.device))[..., None, None]
    index = in_piece.clamp(0, length - 1)
    dtype = positions.rotation.cos.dtype
    added = new.gather(1, index.expand_as(carried)).masked_fill(in_piece != index, 0)
    relayed = ring.recur(carried.to(dtype), all_or_nothing(in_piece < 0, dtype), added.to(dtype))
    return Relayed(relayed.entering.to(new.dtype), relayed.carried.to(new.dtype))


def sinks_in_window(count: int, position: Tensor, window: int) -> Tensor:
    """[B, T, 1, sinks]: the sinks that have not left a token's window, and so must not be counted again."""
    return torch.arange(count, device=position.device) > position[..., None, None] - window


def add_sinks(
    out: Tensor, lse: Tensor, q: Tensor, keys: Tensor, values: Tensor, in_window: Tensor, softcap: float | None
) -> Tensor:
    """Widen the window's softmax by the sinks that have left it.

    The whole window counts as one key, whose value is `out` and whose score is the log-sum-exp `lse`.
    """
    by_group = (keys.shape[3], -1)
    queries = q.to(keys.dtype).unflatten(2, by_group)
    scores = torch.einsum("btgrd,btsgd->btgrs", queries, keys).flatten(2, 3)
    scores = cap(scores * q.shape[-1] ** -0.5, softcap)
    scores = scores.masked_fill(in_window, -torch.inf)
    weights = torch.cat([lse[..., None], scores], -1).softmax(-1)
    sink_weights = weights[..., 1:].unflatten(2, by_group)
    from_sinks = torch.einsum("btgrs,btsgd->btgrd", sink_weights, values).flatten(2, 3)
    return (weights[..., :1] * out + from_sinks).to(out.dtype)
