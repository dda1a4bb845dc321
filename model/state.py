"""All that a lane carries across a cut, as one value. Every tensor has one row for each lane."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from longcarry.configs.schema import ModelConfig
from longcarry.model.block import accum_dtype_of
from longcarry.model.decoding import DecodingCache, KVBuffer
from longcarry.model.memories import memories_of
from longcarry.model.memory import MemoryState
from longcarry.model.window import KVCache, WindowCache


class LayerState(NamedTuple):
    cache: KVCache
    # Not a dictionary, since ZeRO-3's hooks replace the tensors of any dictionary that they meet, in place.
    memory_items: tuple[tuple[str, Tensor], ...]

    @classmethod
    def of(cls, cache: KVCache, memories: MemoryState) -> Self:
        return cls(cache, tuple(memories.items()))

    @property
    def memories(self) -> MemoryState:
        """The state of the memories in and after the layer, each tensor under its `Memory.state_key`."""
        return dict(self.memory_items)


class State(NamedTuple):
    position: Tensor  # [B], int64: how many tokens the current document has had
    layers: tuple[LayerState, ...]

    @classmethod
    def zeros(
        cls, model: ModelConfig, rows: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Self:
        """The state before a document's start. `dtype` is that of the model's weights."""
        layers = []
        for memories in _zero_memories(model, rows, dtype, device):
            layers.append(LayerState.of(_zero_cache(model, model.window, rows, dtype, device), memories))
        return cls(torch.zeros(rows, dtype=torch.int64, device=device), tuple(layers))

    @classmethod
    def for_decoding(
        cls, model: ModelConfig, rows: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Self:
        """As `zeros`, but its keys and values grow with the longest row, up to the window, and are seldom copied.

        Their shapes change from call to call, so it suits neither a compiled model nor a checkpoint.
        """
        layers = []
        for memories in _zero_memories(model, rows, dtype, device):
            cache = DecodingCache(_zero_cache(model, 0, rows, dtype, device), KVBuffer())
            layers.append(LayerState.of(cache, memories))
        return cls(torch.zeros(rows, dtype=torch.int64, device=device), tuple(layers))

    def tensors(self) -> dict[str, Tensor]:
        """By the keys that a checkpoint stores them under."""
        tensors = {"position": self.position}
        for index, layer in enumerate(self.layers):
            for name, tensor in (layer.cache.tensors() | layer.memories).items():
                tensors[f"layers.{index}.{name}"] = tensor
        return tensors

    def map(self, function: Callable[[Tensor], Tensor]) -> "State":
        position = function(self.position)
        layers = []
        for layer in self.layers:
            cache = layer.cache.map(function)
            memories = {name: function(tensor) for name, tensor in layer.memories.items()}
            layers.append(LayerState.of(cache, memories))
        return State(position, tuple(layers))

    def without_non_finite_rows(self) -> "State":
        """A row that holds a NaN or an infinity goes back to the state before a start."""
        is_finite = torch.ones_like(self.position, dtype=torch.bool)
        for tensor in self.tensors().values():
            is_finite &= tensor.isfinite().unsqueeze(-1).flatten(1).all(1)

        def clear(tensor: Tensor) -> Tensor:
            by_row = (-1,) + (1,) * (tensor.ndim - 1)
            return tensor.masked_fill(~is_finite.view(by_row), 0)

        return self.map(clear)

    def filled(self, row: int, position: int) -> dict[str, Tensor]:
        """Views of one row, with only the slots that a document of `position` tokens fills."""
        layers = []
        for layer in self.layers:
            assert isinstance(layer.cache, WindowCache)
            layers.append(LayerState.of(layer.cache.filled(position), layer.memories))
        tensors = State(self.position, tuple(layers)).tensors()
        return {name: tensor[row] for name, tensor in tensors.items()}


def _zero_cache(
    model: ModelConfig, slots: int, rows: int, dtype: torch.dtype, device: torch.device | str
) -> WindowCache:
    def zeros(slots: int) -> Tensor:
        return torch.zeros(rows, slots, model.num_key_value_heads, model.head_dim, dtype=dtype, device=device)

    return WindowCache(zeros(slots), zeros(slots), zeros(model.sinks), zeros(model.sinks))


def _zero_memories(model: ModelConfig, rows: int, dtype: torch.dtype, device: torch.device | str) -> list[MemoryState]:
    by_layer: list[MemoryState] = [{} for _ in range(model.num_hidden_layers)]
    for memory in memories_of(model):
        for name, shape in memory.state_shapes().items():
            for layer in memory.layers():
                zeros = torch.zeros(rows, *shape, dtype=accum_dtype_of(dtype), device=device)
                by_layer[layer][memory.state_key(name)] = zeros
    return by_layer
