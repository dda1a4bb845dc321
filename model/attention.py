"""Qwen2's grouped-query attention, over a sliding window with sinks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import PORTABLE, Kernels
from longcarry.kernels.common.select import zero_where
from longcarry.kernels.common.softcap import cap
from longcarry.model.block import Statistics
from longcarry.model.moda import MoDA
from longcarry.model.one_query import one_query
from longcarry.model.positions import Positions, first_keys
from longcarry.model.projection import project_apart
from longcarry.model.state import LayerState
from longcarry.model.tape import Tape

Carried = tuple[Tensor, Tensor, Tensor, Tensor, Tape | None]  # keys, values, sink keys, sink values


class Attention(nn.Module):
    def __init__(self, model: ModelConfig, kernels: Kernels, with_depth: bool, merged: bool = False) -> None:
        """`merged` makes one matrix product of all projections of the input. Only compiled code gains by that."""
        super().__init__()
        self.merged = merged
        self.kernels, self.head_dim, self.window, self.softcap = kernels, model.head_dim, model.window, model.softcap
        width, shared_width = model.hidden_size, model.num_key_value_heads * model.head_dim
        self.q_proj = nn.Linear(width, width, model.attention_bias)
        self.k_proj = nn.Linear(width, shared_width, model.attention_bias)
        self.v_proj = nn.Linear(width, shared_width, model.attention_bias)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.moda = MoDA(model, kernels, with_depth) if model.has_linear_path or with_depth else None

    def forward(
        self, x: Tensor, at: Positions, state: LayerState, sources: Tensor | None
    ) -> tuple[Tensor, LayerState, Statistics]:
        projected = self._projections(x)
        q, k, v = (part.unflatten(2, (-1, self.head_dim)) for part in projected[:3])
        q_hat, k_hat = at.rotation.apply(q), at.rotation.apply(k)

        attend = self._in_chunks if state.tape is None else self._decoding
        out, carried = attend(q, q_hat, k_hat, v, at, state)

        sums, statistics = state.sums, {}
        if self.moda is not None:
            out, sums, statistics = self.moda(projected[3:], out, q, q_hat, k_hat, v, at.starts, sums, sources)
        keys, values, sink_keys, sink_values, tape = carried
        # Not `_replace`, which torch 2.11 compiles to an empty tuple.
        state = LayerState(keys, values, sink_keys, sink_values, sums, None, None, tape)
        return self.o_proj(out.flatten(2)), state, statistics

    def _projections(self, x: Tensor) -> list[Tensor]:
        """q, k and v, then the logits of MoDA's gates."""
        linears, gates = (self.q_proj, self.k_proj, self.v_proj), self.moda.gates() if self.moda else []
        if self.merged:
            return project_apart(x, [*((linear.weight, linear.bias) for linear in linears), *gates])
        return [*(linear(x) for linear in linears), *(F.linear(x, *gate) for gate in gates)]

    def _in_chunks(
        self, q: Tensor, q_hat: Tensor, k_hat: Tensor, v: Tensor, at: Positions, state: LayerState
    ) -> tuple[Tensor, Carried]:
        """Shapes never change and the host never waits, as training needs."""
        (keys, next_keys), (values, next_values) = _slide(state.keys, k_hat, at), _slide(state.values, v, at)
        out, lse = self.kernels.window_attention.attend(q_hat, keys, values, at.mask, self.softcap)
        sink_keys, sink_values = state.sink_keys, state.sink_values
        if at.sink_rotation is not None:
            (keys, sink_keys), (values, sink_values) = _sinks(sink_keys, k_hat, at), _sinks(sink_values, v, at)
            out = self._with_sinks(out, lse, at.sink_rotation.apply(q), keys, values, at.position)
        return out, (next_keys, next_values, sink_keys, sink_values, None)

    def _decoding(
        self, q: Tensor, q_hat: Tensor, k_hat: Tensor, v: Tensor, at: Positions, state: LayerState
    ) -> tuple[Tensor, Carried]:
        """The host looks at the positions, and leaves out the work that they do not need."""
        assert state.tape
        positions = at.position.tolist()
        lowest, highest = min(map(min, positions)), max(map(max, positions))
        tape, (keys, values) = state.tape.extend((state.keys, state.values), (k_hat, v))
        carried, sink_keys, sink_values = state.keys.shape[1], state.sink_keys, state.sink_values
        count = sink_keys.shape[1]
        sink_rotation = at.sink_rotation if highest >= self.window else None

        if q.shape[1] == 1 and lowest >= count:
            parts = [(q_hat, keys, values)]
            if sink_rotation:
                parts.append((sink_rotation.apply(q), sink_keys, sink_values))
            hidden = None
            if lowest < (self.window + count - 1 if sink_rotation else carried):
                hidden = torch.arange(carried + 1, device=q.device) < first_keys(at.position, carried, self.window)
                if sink_rotation:
                    hidden = torch.cat([hidden, self._in_window(count, at.position).flatten(1)], 1)
            out = one_query(parts, hidden, self.softcap)
        else:
            first = first_keys(at.position, carried, self.window)
            out, lse = PORTABLE.window_attention.attend(q_hat, keys, values, first, self.softcap)
            if count:
                (keys, sink_keys), (values, sink_values) = _sinks(sink_keys, k_hat, at), _sinks(sink_values, v, at)
            if sink_rotation:
                out = self._with_sinks(out, lse, sink_rotation.apply(q), keys, values, at.position)
        next_keys, next_values = tape.last(min(highest + 1, self.window - 1))
        return out, (next_keys, next_values, sink_keys, sink_values, tape)

    def _in_window(self, sinks: int, position: Tensor) -> Tensor:
        """[B, T, 1, sinks]: those that a token sees in its window, if at all."""
        return torch.arange(sinks, device=position.device) > position[..., None, None] - self.window

    def _with_sinks(
        self, out: Tensor, lse: Tensor, q: Tensor, keys: Tensor, values: Tensor, position: Tensor
    ) -> Tensor:
        """Widen the window's softmax by the sinks that have left it. The window counts as one key, scored `lse`."""
        by_group = (keys.shape[3], -1)
        scores = torch.einsum("btgrd,btsgd->btgrs", q.to(keys.dtype).unflatten(2, by_group), keys).flatten(2, 3)
        in_window = self._in_window(keys.shape[2], position)
        scores = cap(scores * self.head_dim**-0.5, self.softcap).masked_fill(in_window, -torch.inf)
        weights = torch.cat([lse[..., None], scores], -1).softmax(-1)
        from_sinks = torch.einsum("btgrs,btsgd->btgrd", weights[..., 1:].unflatten(2, by_group), values).flatten(2, 3)
        return (weights[..., :1] * out + from_sinks).to(out.dtype)


def _slide(carried: Tensor, new: Tensor, at: Positions) -> tuple[Tensor, Tensor]:
    """The carried window followed by the chunk, and the window to carry on."""
    window = carried.shape[1]
    joined = torch.cat([zero_where(at.position[:, :1, None, None] == 0, carried), new], 1)
    age = torch.arange(window - 1, -1, -1, device=new.device)
    return joined, zero_where((age > at.position[:, -1:])[..., None, None], joined[:, -window:])


def _sinks(carried: Tensor, new: Tensor, at: Positions) -> tuple[Tensor, Tensor]:
    """Each token's sinks [B, T, sinks, G, d], zero where they are yet to come, and the sinks to carry on."""
    count, length = carried.shape[1], new.shape[1]
    sink, t = torch.arange(count, device=new.device), torch.arange(length, device=new.device)
    in_chunk = (t - at.position)[..., None] + sink
    index = torch.where(in_chunk < 0, sink, count + in_chunk.clamp(max=length - 1))
    # In fp32, because a sink's gradient is a sum over a whole document.
    pool = torch.cat([carried, new], 1).to(at.rotation.cos.dtype)
    sinks = pool.gather(1, index.flatten(1)[..., None, None].expand(-1, -1, *new.shape[2:])).unflatten(1, (-1, count))
    sinks = sinks.masked_fill((sink > at.position[..., None])[..., None, None], 0)
    return sinks, sinks[:, -1].to(new.dtype, copy=True, memory_format=torch.contiguous_format)
