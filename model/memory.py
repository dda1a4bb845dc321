"""The protocol that every memory implements. docs/own-memory.md shows how to write one.

A `Memory` holds no tensors. It describes one kind of memory, over all layers, to the rest of longcarry.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.configs.schema import ModelConfig
from longcarry.model.block import Block, Execution, Statistics, sample
from longcarry.model.initial import Initial
from longcarry.model.ring import Ring

type Shapes = Mapping[str, Sequence[int]]
type Measured = Mapping[int, Mapping[str, float]]  # a step's statistics, by layer and then by name
MemoryState = dict[str, Tensor]

LEAST_READ_OUT = 1e-3  # as a share of the residual stream; bf16 rounds away anything smaller


class Weight(NamedTuple):
    """How one parameter begins and learns."""

    initial: Initial
    # Its value when the memory is added to a trained model, from that model's weights by name. By default, `initial`.
    on_trained: Callable[[Callable[[str], Tensor], Sequence[int]], Tensor] | None = None
    learns: bool = True  # or else it keeps its initial value, as a mask or a fixed random matrix does
    # These two concern matrices. A vector always learns by AdamW, without weight decay.
    muon: bool = True
    decay: bool = True


class Memory[Options](ABC):
    def __init__(self, name: str, options: Options, model: ModelConfig) -> None:
        self.name = name  # its statistics are logged as NAME/STATISTIC/LAYER
        self.options = options  # its section of the config
        self.model = model

    @property
    def title(self) -> str:
        """What messages and the model card call it."""
        return self.name

    @abstractmethod
    def layers(self) -> Sequence[int]:
        """The indices of the layers that have it."""

    @abstractmethod
    def module_name(self, layer: int) -> str:
        """Where its parameters lie in the `Decoder`. This is part of the stored format."""

    @abstractmethod
    def weights(self, layer: int) -> dict[str, Weight]:
        """Every parameter that it has in that module, by name."""

    @abstractmethod
    def state_shapes(self) -> Shapes:
        """What one lane carries across a cut, in each of its layers. The state is fp32, and zero before a start."""

    def state_key(self, name: str) -> str:
        """The key of that part of its state within a layer's state. This is part of the stored format."""
        return f"{self.name}.{name}"

    def flops_per_token(self, layer: int, shapes: Shapes) -> float:
        """Of the matrix products, forward and backward. By default, each of its matrices is applied once."""
        return sum(6 * math.prod(shape) for shape in shapes.values() if len(shape) == 2)

    def saved_values(self, layer: int, value_bytes: int, compiled: bool) -> float:
        """The values for each token that the backward pass needs. `longcarry check` estimates memory from them."""
        state_size = sum(math.prod(shape) for shape in self.state_shapes().values())
        return 4 * self.model.hidden_size + 3 * min(state_size, self.model.hidden_size)

    @abstractmethod
    def health(self, measured: Measured) -> list[str]:
        """Lines for the log that say whether it is alive."""

    @abstractmethod
    def describe(self) -> str:
        """A phrase for the model card."""


class Injector(Block, ABC):
    """A memory's module after one layer. It reads the residual stream, and adds to it what it remembers."""

    @abstractmethod
    def mix(self, x: Tensor, starts: Tensor, state: MemoryState) -> tuple[Tensor, MemoryState, Statistics]:
        """From the stream x [B, T, D] and the state before it: what to add to x, the next state, and statistics.

        Nothing from before a token that `starts` [B, T] marks may reach that token, or any later one.
        For context parallelism, take a further parameter `ring=None`, and relay the state through it.
        """

    def compute(
        self, x: Tensor, starts: Tensor, state: MemoryState, ring: Ring | None
    ) -> tuple[Tensor, MemoryState, Statistics]:
        options = {} if ring is None else {"ring": ring}
        # A copy, since `mix` may assign to it, and activation checkpointing calls this again with the same dictionary.
        read, next_state, statistics = self.mix(x, starts, dict(state), **options)
        if self.training:
            read_out = sample(read).norm(dim=-1) / sample(x).norm(dim=-1)
            statistics = statistics | {"read_out": read_out.mean(1)}
        return x + read, next_state, statistics

    def forward(self, x: Tensor, starts: Tensor, state: MemoryState, ring: Ring | None = None) -> Any:
        output, next_state, statistics = super().forward(x, starts, state, ring)
        self._require_alike({"the stream": x} | state, {"the stream": output} | next_state)
        for name, value in statistics.items():
            if value.shape != x.shape[:1] or not name.isidentifier():
                raise UserError(
                    f"{type(self).__name__}.mix gives the statistic {name!r} as {_layout(value)}; it must have one "
                    "value for each row, and a name of letters, digits and underscores"
                )
        return output, next_state, statistics

    def _require_alike(self, given: MemoryState, returned: MemoryState) -> None:
        """A state that came back in bf16, say, would be rounded at every cut without a sign."""
        for name in given | returned:
            before = _layout(given.get(name))
            after = _layout(returned.get(name))
            if before != after:
                raise UserError(f"{type(self).__name__}.mix got {name} as {before}, but leaves it as {after}")


def _layout(tensor: Tensor | None) -> str:
    return "nothing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"


class InjectedMemory[Options](Memory[Options]):
    """A memory that has an `Injector` after every `stride`-th layer."""

    def __init__(self, name: str, options: Options, model: ModelConfig, stride: int) -> None:
        super().__init__(name, options, model)
        self.stride = stride

    @abstractmethod
    def build(self, execution: Execution) -> Injector:
        """The module for one layer."""

    def layers(self) -> Sequence[int]:
        return range(self.stride - 1, self.model.num_hidden_layers, self.stride)

    def can_be_split(self) -> bool:
        """Whether it runs under context parallelism."""
        with torch.device("meta"):
            injector = self.build(Execution())
        return "ring" in inspect.signature(injector.mix).parameters

    def injector_key(self, layer: int) -> str:
        """Its key in `Decoder.injectors`."""
        return f"{self.name}_{layer}"

    def module_name(self, layer: int) -> str:
        return f"injectors.{self.injector_key(layer)}"

    def health(self, measured: Measured) -> list[str]:
        lines = []
        for layer, statistics in measured.items():
            read_out = statistics["read_out"]
            faults = [] if read_out >= LEAST_READ_OUT else ["it is not read"]
            lines.append(f"{self.title} after layer {layer}: read-out {read_out:.2%} of the stream: {verdict(faults)}")
        return lines

    def describe(self) -> str:
        return f"an injector after every {self.stride} layers"


def verdict(faults: Sequence[str]) -> str:
    """The end of a line of `Memory.health`."""
    return f"NOT ALIVE: {', '.join(faults)}" if faults else "alive"
