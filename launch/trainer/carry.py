"""The values of `train.carry`: three ways to run forward and backward over the chunks that some lanes have in a step.

Each takes the state before the first chunk, adds to the step's gradient, and returns the state after the last chunk.
Under context parallelism, what is a chunk here is the rank's piece of a round, and the cuts are those between rounds.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.data.loader.batches import MicroBatch
from longcarry.data.loader.split import Split
from longcarry.model.decoder import Output
from longcarry.model.state import State

# Records what a pass has measured, and returns its share of the step's loss.
type Note = Callable[[Output], Tensor]


class Passes(Protocol):
    """What the procedures need of `Engine`, which describes each."""

    split: Split

    def forward(self, batch: MicroBatch, state: State, **options: Any) -> Output: ...

    def backward(self, loss: Tensor) -> None: ...

    def gradient_of(self, leaf: Tensor) -> Tensor: ...


def summed_loss(output: Output) -> Tensor:
    """The `Note` that measures nothing."""
    assert output.loss is not None
    return output.loss


def detached(engine: Passes, chunks: list[MicroBatch], state: State, note: Note) -> State:
    """Truncated BPTT: the state crosses each cut, and the gradient does not."""
    for micro in chunks:
        output = engine.forward(micro, state)
        engine.backward(note(output))
        state = output.state.map(Tensor.detach)
    return state


def none(engine: Passes, chunks: list[MicroBatch], state: State, note: Note) -> State:
    """Every chunk begins from an empty state, as if a document started there."""
    for micro in chunks:
        micro.starts[:, 0] |= engine.split.begins_a_chunk
    return detached(engine, chunks, state, note)


def exact(engine: Passes, chunks: list[MicroBatch], state: State, note: Note) -> State:
    """Full BPTT within the step, with one chunk's activations at a time: find each cut's state, then walk back."""
    # They are allocated in one piece, as states scattered among the freed activations would take twice their size.
    at_cuts = state.map(lambda x: x.new_empty(len(chunks), *x.shape))
    for cut in range(len(chunks)):
        if cut:
            with torch.no_grad():
                state = engine.forward(chunks[cut - 1], state, predict=None).state
        for kept, x in zip(at_cuts.tensors().values(), state.tensors().values(), strict=True):
            kept[cut] = x
    # `later` is the gradient of the later chunks' loss with respect to the state that this chunk leaves. The last chunk
    # gets zeros, so that all backward passes run the same operations: ZeRO-3 prefetches weights only while they do.
    later = {name: torch.zeros_like(x) for name, x in state.tensors().items() if x.is_floating_point() and x.numel()}
    for cut, micro in reversed(list(enumerate(chunks))):
        entering = at_cuts.map(partial(_leaf, cut))
        output = engine.forward(micro, entering)
        if micro is chunks[-1]:
            state = output.state.map(Tensor.detach)
        leaving = output.state.tensors()
        engine.backward(note(output) + sum((leaving[name] * grad).sum() for name, grad in later.items()))
        if cut:
            leaves = entering.tensors()
            later = {name: _gradient_of_state(engine, name, leaves[name]) for name in later}
    return state


def _gradient_of_state(engine: Passes, name: str, leaf: Tensor) -> Tensor:
    """Taking a missing gradient for zero would hide the one fault that `exact` must not have."""
    if leaf.grad is None:
        raise UserError(
            f"no gradient reaches the state {name}, which train.carry=exact needs; if your memory detaches it on "
            "purpose, use train.carry=detached"
        )
    return engine.gradient_of(leaf)


def _leaf(cut: int, stored: Tensor) -> Tensor:
    return stored[cut].clone().requires_grad_(cut > 0 and stored.is_floating_point())


PROCEDURES = {"detached": detached, "exact": exact, "none": none}  # by `train.carry`
