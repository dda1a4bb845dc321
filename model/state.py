"""All that a lane carries across a cut, as one value. Every tensor has one row a lane."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from longcarry.configs.schema import ModelConfig
from longcarry.model.tape import Tape


class LayerState(NamedTuple):
    """A layer's share. Slots that the current document has not filled hold zeros; a part that is off is None."""

    keys: Tensor  # [B, window, G, d]: rotated; the newest is last
    values: Tensor
    sink_keys: Tensor  # [B, sinks, G, d]: the document's first tokens
    sink_values: Tensor
    sums: Tensor | None  # [B, G, d + 1, d], fp32: the linear path's
    h: Tensor | None  # [B, hidden_size], fp32: the fast state of the injector that follows the layer
    c: Tensor | None  # [B, state_dim], fp32: its slow state
    tape: Tape | None = None  # see `State.for_decoding`


class State(NamedTuple):
    position: Tensor  # [B], int64: the tokens that the current document has had
    layers: tuple[LayerState, ...]

    @classmethod
    def zeros(
        cls, model: ModelConfig, rows: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Self:
        """The state at a start. `dtype` is that of the model's weights."""
        wide, groups, width = torch.promote_types(dtype, torch.float32), model.num_key_value_heads, model.head_dim

        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(rows, *shape, dtype=dtype, device=device)

        def layer(index: int) -> LayerState:
            dsrn = model.dsrn if model.has_injector(index) else None
            return LayerState(
                keys=zeros(dtype, model.window, groups, width),
                values=zeros(dtype, model.window, groups, width),
                sink_keys=zeros(dtype, model.sinks, groups, width),
                sink_values=zeros(dtype, model.sinks, groups, width),
                sums=zeros(wide, groups, width + 1, width) if model.has_linear_path else None,
                h=zeros(wide, model.hidden_size) if dsrn else None,
                c=zeros(wide, dsrn.state_dim) if dsrn else None,
            )

        return cls(zeros(torch.int64), tuple(map(layer, range(model.num_hidden_layers))))

    @classmethod
    def for_decoding(
        cls, model: ModelConfig, rows: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> Self:
        """As `zeros`, but its keys and values grow with the longest row, up to the window, and are seldom copied.

        Their shapes change from call to call, so it suits neither a compiled model nor a checkpoint.
        """
        position, layers = cls.zeros(model.model_copy(update={"window": 0}), rows, dtype, device)
        return cls(position, tuple(layer._replace(tape=Tape()) for layer in layers))

    def tensors(self) -> dict[str, Tensor]:
        return {"position": self.position} | {
            f"layers.{index}.{name}": tensor
            for index, layer in enumerate(self.layers)
            for name, tensor in layer._asdict().items()
            if isinstance(tensor, Tensor)
        }

    def map(self, function: Callable[[Tensor], Tensor]) -> "State":
        layers = (LayerState._make(function(x) if isinstance(x, Tensor) else x for x in layer) for layer in self.layers)
        return State(function(self.position), tuple(layers))

    def without_non_finite_rows(self) -> "State":
        """A row that holds a NaN or an infinity goes back to a start."""
        finite = torch.stack([x.isfinite().unsqueeze(-1).flatten(1).all(1) for x in self.tensors().values()]).all(0)
        return self.map(lambda x: x.masked_fill(~finite.view(-1, *[1] * (x.ndim - 1)), 0))

    def filled(self, row: int, position: int) -> dict[str, Tensor]:
        """Views of one row, cut down to the slots that `position` tokens fill."""
        views = {}
        for name, tensor in self.tensors().items():
            views[name] = tensor[row]
            if name.endswith((".keys", ".values")):
                views[name] = tensor[row, max(0, tensor.shape[1] - position) :]
            elif name.endswith((".sink_keys", ".sink_values")):
                views[name] = tensor[row, :position]
        return views
