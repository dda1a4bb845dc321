"""Context parallelism: a ring of ranks that run consecutive pieces of the same lanes at the same time.

Each rank receives the state that enters its piece. The first rank has carried that state itself, so it receives the
state after the last piece instead, and carries that on. What the other ranks carry is never read.

A recurrence crosses a piece by its summary: what it keeps of the entering state, and what it adds. That idea is from
LASP-2, by Sun et al. (2025).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from longcarry.kernels.scan import GatedScan
from longcarry.kernels.scan.summary import log_kept

# A compiled graph cannot hold a process group. It names the group by its size, as a rank is in one ring of each size.
_GROUPS: dict[int, dist.ProcessGroup] = {}


class Relayed(NamedTuple):
    entering: Tensor  # the state before this rank's piece
    carried: Tensor  # the state to carry on


class Ring(NamedTuple):
    """A rank's place is held in tensors, so that all ranks compile one graph, with one order of collectives."""

    size: int
    is_first: Tensor  # a bool
    earlier: Tensor  # [size], bool: the pieces before this rank's, or on the first rank all of them
    detaches: bool  # whether the gradient stops between the pieces

    def slide(self, carried: Tensor, advance: Callable[[Tensor], Tensor], pieces: int) -> Relayed:
        """Relay a state that holds only the last few tokens, which lie in at most so many `pieces`.

        `advance` takes a state through this rank's piece. Each hop to the next rank adds one piece to what is known.
        """
        entering = received = carried
        for _ in range(min(pieces, self.size)):
            received = _shift(self._outgoing(advance(entering)), self.size, 1)
            entering = torch.where(self.is_first, carried, received)
        return Relayed(entering, received)

    def recur(self, carried: Tensor, log_keep: Tensor, add: Tensor) -> Relayed:
        """Relay a state that this rank's piece turns into exp(log_keep) × state + add.

        `log_keep` broadcasts to the state's shape. It is -inf where a document starts in the piece.
        """
        log_keep = log_keep.expand_as(add)
        add = add + _kept(torch.where(self.is_first, carried, 0), log_keep)
        summary = self._outgoing(torch.stack([log_keep, add]))
        summaries = _exchange(summary.expand(self.size, *summary.shape))
        is_earlier = self.earlier.view(-1, *[1] * summary.ndim)
        log_keeps, adds = torch.where(is_earlier, summaries, 0).unbind(1)
        of_later_pieces = torch.cat([log_keeps[1:], torch.zeros_like(log_keeps[:1])]).flip(0).cumsum(0).flip(0)
        received = _kept(adds, of_later_pieces).sum(0)
        return Relayed(torch.where(self.is_first, carried, received), received)

    def _outgoing(self, x: Tensor) -> Tensor:
        return x.detach() if self.detaches else x


def ring_of(group: dist.ProcessGroup, device: torch.device, detaches: bool) -> Ring:
    size = group.size()
    place = group.rank()
    _GROUPS[size] = group
    earlier = torch.arange(size, device=device) < (place or size)
    return Ring(size, torch.tensor(place == 0, device=device), earlier, detaches)


def all_or_nothing(is_kept: Tensor, dtype: torch.dtype) -> Tensor:
    """The `log_keep` of a state that never decays."""
    return is_kept.to(dtype).log()


def scan_in(
    ring: Ring | None,
    gated_scan: GatedScan,
    inputs: Tensor,
    bias: Tensor,
    starts: Tensor,
    carried: Tensor,
    surprise: Tensor | None = None,
    weight: Tensor | None = None,
) -> tuple[Tensor, Relayed]:
    """Every state of `gated_scan`, in a ring or alone."""
    if ring is None:
        states, last = gated_scan(inputs, bias, starts, carried, surprise, weight)
        return states, Relayed(carried, last)
    _, added = gated_scan(inputs, bias, starts, torch.zeros_like(carried), surprise, weight)
    relayed = ring.recur(carried, log_kept(inputs, bias, starts, surprise, weight), added)
    states, _ = gated_scan(inputs, bias, starts, relayed.entering, surprise, weight)
    return states, relayed


def _kept(state: Tensor, log_keep: Tensor) -> Tensor:
    """What lies before a start is dropped by selection, so that a NaN there goes too."""
    is_kept = log_keep > -torch.inf
    return torch.where(is_kept, state, 0) * torch.where(is_kept, log_keep, 0).exp()


@torch.library.custom_op("longcarry::exchange", mutates_args=())
def _exchange(x: Tensor) -> Tensor:
    """Row i of x goes to the ring's rank i, and row i of the result comes from it."""
    received = _alike(x)
    dist.all_to_all_single(received, x.contiguous(), group=_GROUPS[len(x)])
    return received


@torch.library.custom_op("longcarry::shift", mutates_args=())
def _shift(x: Tensor, size: int, step: int) -> Tensor:
    """x goes to the rank that is `step` places on, and the result comes from the one that is as many places back."""
    group = _GROUPS[size]
    rows_to = [0] * size
    rows_from = [0] * size
    rows_to[(group.rank() + step) % size] = len(x)
    rows_from[(group.rank() - step) % size] = len(x)
    received = _alike(x)
    dist.all_to_all_single(received, x.contiguous(), rows_from, rows_to, group=group)
    return received


def _alike(x: Tensor, *_: int) -> Tensor:
    return x.new_empty(x.shape)


def _save_direction(ctx: Any, inputs: tuple[Tensor, int, int], output: Tensor) -> None:
    _, ctx.size, ctx.step = inputs


def _shift_back(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _shift(grad, ctx.size, -ctx.step), None, None


_exchange.register_fake(_alike)
_exchange.register_autograd(lambda ctx, grad: _exchange(grad))
_shift.register_fake(_alike)
_shift.register_autograd(_shift_back, setup_context=_save_direction)
