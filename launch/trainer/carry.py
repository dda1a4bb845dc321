"""Forward and backward over one group of lanes' chunks of a step."""

from collections.abc import Callable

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
    at_cuts = [state]
    for micro in chunks[:-1]:
        at_cuts.append(engine.advance(micro, at_cuts[-1]))
    later: dict[str, Tensor] = {}  # the gradient of the later chunks' loss, by the state that this chunk leaves
    for micro in reversed(chunks):
        entering = at_cuts.pop().map(lambda x: x.detach().requires_grad_(bool(at_cuts) and x.is_floating_point()))
        output = engine.forward(micro, entering)
        if micro is chunks[-1]:
            state = output.state.map(Tensor.detach)
        leaving = output.state.tensors()
        engine.backward(note(output) + sum((leaving[name] * grad).sum() for name, grad in later.items()))
        later = {name: engine.gradient_of(x) for name, x in entering.tensors().items() if x.grad is not None}
    return state
