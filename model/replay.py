"""Decode from a CUDA graph. A token takes thousands of small kernels, which take far longer to launch than to run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longcarry.kernels.checks import TOLERANCE, relative_error
from longcarry.model.decoder import Decoder, Output
from longcarry.model.decoding import DecodingCache, Part, allocate, one_query
from longcarry.model.moda import Heads
from longcarry.model.positions import Positions
from longcarry.model.sinks import sinks_in_window
from longcarry.model.state import LayerState, State
from longcarry.model.window import Softmax, WindowCache


class RingCache(NamedTuple):
    """A KV cache that is written in place, so that its tensors never move. Position p lies in slot p % slots.

    It takes one token at a time. All rows must be at the same position, and past their sinks.
    """

    window: WindowCache

    @classmethod
    def after(cls, cache: DecodingCache, position: int, slots: int) -> "RingCache":
        """The cache of rows that have read `position` tokens."""

        def ring(carried: Tensor) -> Tensor:
            filled = torch.arange(position - carried.shape[1], position, device=carried.device) % slots
            return allocate(carried, slots).zero_().index_copy_(1, filled, carried)

        return cls(cache.window._replace(keys=ring(cache.window.keys), values=ring(cache.window.values)))

    @property
    def keys(self) -> Tensor:
        return self.window.keys

    def attend(self, heads: Heads, positions: Positions, softmax: Softmax) -> tuple[Tensor, "RingCache"]:
        keys, values, sink_keys, sink_values = self.window
        slots = keys.shape[1]
        slot = positions.position[0] % slots
        keys.index_copy_(1, slot, heads.k_hat.to(keys.dtype))
        values.index_copy_(1, slot, heads.v.to(values.dtype))
        parts = [Part(heads.q_hat, keys, values)]
        hidden = torch.arange(slots, device=keys.device) > positions.position
        if positions.sink_rotation:
            parts.append(Part(positions.sink_rotation.apply(heads.q), sink_keys, sink_values))
            in_window = sinks_in_window(sink_keys.shape[1], positions.position, softmax.window)
            hidden = torch.cat([hidden, in_window.flatten(1)], 1)
        return one_query(parts, hidden, softmax.softcap), self

    def tensors(self) -> dict[str, Tensor]:
        return self.window.tensors()

    def map(self, function: Callable[[Tensor], Tensor]) -> "RingCache":
        return RingCache(self.window.map(function))


class _Step:
    """One token's pass, from fixed tensors to fixed tensors. It advances its own state."""

    def __init__(self, decoder: Decoder, tokens: Tensor, state: State, position: int, slots: int) -> None:
        self.decoder = decoder
        self.tokens = torch.zeros_like(tokens)
        self.starts = torch.zeros_like(tokens, dtype=torch.bool)
        layers = []
        for layer in state.layers:
            assert isinstance(layer.cache, DecodingCache)
            memories = {name: tensor.clone() for name, tensor in layer.memories.items()}
            layers.append(LayerState.of(RingCache.after(layer.cache, position, slots), memories))
        self.state = State(state.position.clone(), tuple(layers))
        self._run: Callable[[], None] = self.advance
        if tokens.is_cuda:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.advance()
            self._run = graph.replay

    def advance(self) -> None:
        self.logits, _, after, _ = self.decoder(self.tokens, self.starts, self.state)
        before = self.state.tensors()
        changed = {name: new for name, new in after.tensors().items() if new is not before[name]}
        storages = {tensor.untyped_storage().data_ptr() for tensor in before.values()}
        for name, new in changed.items():  # A memory may hand on one part of its old state as another part of the new.
            if new.untyped_storage().data_ptr() in storages:
                changed[name] = new.clone()
        for name, new in changed.items():
            before[name].copy_(new)

    def __call__(self, tokens: Tensor) -> Output:
        self.tokens.copy_(tokens)
        self._run()
        return Output(self.logits, None, self.state, {})


class ReplayedDecoder:
    """A `forward` for one call of `generation.stream`, which must not go on beyond `longest` tokens with its prompt.

    The first replay is compared with a plain pass. If they differ, or if the model cannot be recorded because a
    memory of the user's reads values on the host, it goes on with plain passes.
    """

    def __init__(self, decoder: Decoder, longest: int) -> None:
        self.decoder = decoder
        self.slots = min(decoder.config.window, longest)
        self.step: _Step | None = None
        self._position = 0
        self._has_tried = False

    def __call__(self, tokens: Tensor, starts: Tensor, state: State, **options: Any) -> Output:
        if self.step:
            return self.step(tokens)
        output = self.decoder(tokens, starts, state, **options)
        is_past_the_sinks = self._position >= max(1, self.decoder.config.sinks)
        if output.logits is not None and is_past_the_sinks and not self._has_tried:
            self._has_tried = True
            self.step = self._checked_step(tokens, state, output.logits)
        self._position += tokens.shape[1]
        return output

    def _checked_step(self, tokens: Tensor, state: State, expected: Tensor) -> _Step | None:
        try:
            step = _Step(self.decoder, tokens, state, self._position, self.slots)
        except RuntimeError:
            return None
        logits = step(tokens).logits
        assert logits is not None
        return step if relative_error(logits, expected) < TOLERANCE[expected.dtype] else None
