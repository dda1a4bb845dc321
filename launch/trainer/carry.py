"""Forward and backward over one group of lanes' chunks of a step."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from longcarry.data.loader.batches import MicroBatch
from longcarry.model.decoder import Output
from longcarry.model.state import State

Note = Callable[[Output], Tensor]  # takes a pass's measurements, and returns its share of the step's loss


class Passes(Protocol):
    """What the procedures need of `Engine`, which describes each."""

    def forward(self, batch: MicroBatch, state: State, **options: bool) -> Output: ...

    def backward(self, loss: Tensor) -> None: ...

    def gradient_of(self, leaf: Tensor) -> Tensor: ...


def summed_loss(output: Output) -> Tensor:
    """The `Note` that measures nothing."""
    assert output.loss is not None
    return output.loss


def detached(engine: Passes, chunks: list[MicroBatch], state: State, note: Note) -> State:
    for micro in chunks:
        output = engine.forward(micro, state)
        engine.backward(note(output))
        state = output.state.map(Tensor.detach)
    return state


def none(engine: Passes, chunks: list[MicroBatch], state: State, note: Note) -> State:
    for micro in chunks:
        micro.starts[:, 0] = True
    return detached(engine, chunks, state, note)


def exact(engine: Passes, chunks: list[MicroBatch], state: State, note: Note) -> State:
    """The uncut gradient, from one chunk's activations at a time: find the state at each cut, then walk back."""
    # In one piece: states that lay scattered among the freed activations would take twice their size.
    at_cuts = state.map(lambda x: x.new_empty(len(chunks), *x.shape))
    for cut in range(len(chunks)):
        if cut:
            with torch.no_grad():
                state = engine.forward(chunks[cut - 1], state, with_head=False).state
        for kept, x in zip(at_cuts.tensors().values(), state.tensors().values(), strict=True):
            kept[cut] = x
    # The gradient of the later chunks' loss, by the state that this chunk leaves. The last chunk gets zeros, so that
    # all backward passes take one course: ZeRO-3 fetches weights ahead only while they do.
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
            later = {name: engine.gradient_of(leaves[name]) for name in later}
    return state


def _leaf(cut: int, stored: Tensor) -> Tensor:
    return stored[cut].clone().requires_grad_(cut > 0 and stored.is_floating_point())


PROCEDURES = {"detached": detached, "exact": exact, "none": none}  # by `train.carry`
