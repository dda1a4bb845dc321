"""Forward and backward over one group of lanes' chunks of a step."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from longcarry.data.batches import MicroBatch
from longcarry.launch.trainer.engine import Engine
from longcarry.model.decoder import Output
from longcarry.model.state import State

Note = Callable[[Output], Tensor]  # takes a pass's measurements, and returns its share of the step's loss


def detached(engine: Engine, chunks: list[MicroBatch], state: State, note: Note) -> State:
    for micro in chunks:
        output = engine.forward(micro, state)
        engine.backward(note(output))
        state = output.state.map(Tensor.detach)
    return state


def none(engine: Engine, chunks: list[MicroBatch], state: State, note: Note) -> State:
    for micro in chunks:
        micro.starts[:, 0] = True
    return detached(engine, chunks, state, note)


def exact(engine: Engine, chunks: list[MicroBatch], state: State, note: Note) -> State:
    """The uncut gradient, from one chunk's activations at a time: find the state at each cut, then walk back."""
    # In one piece: states that lay scattered among the freed activations would take twice their size.
    at_cuts = state.map(lambda x: x.new_empty(len(chunks), *x.shape))
    for cut in range(len(chunks)):
        state = engine.advance(chunks[cut - 1], state) if cut else state
        for kept, x in zip(at_cuts.tensors().values(), state.tensors().values(), strict=True):
            kept[cut] = x
    later: dict[str, Tensor] = {}  # the gradient of the later chunks' loss, by the state that this chunk leaves
    for cut, micro in reversed(list(enumerate(chunks))):
        entering = at_cuts.map(partial(_leaf, cut))
        output = engine.forward(micro, entering)
        if micro is chunks[-1]:
            state = output.state.map(Tensor.detach)
        leaving = output.state.tensors()
        engine.backward(note(output) + sum((leaving[name] * grad).sum() for name, grad in later.items()))
        later = {name: engine.gradient_of(x) for name, x in entering.tensors().items() if x.grad is not None}
    return state


def _leaf(cut: int, stored: Tensor) -> Tensor:
    return stored[cut].clone().requires_grad_(cut > 0 and stored.is_floating_point())
