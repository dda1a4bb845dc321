"""Qwen2's grouped-query attention, over a sliding window with sinks, and blended with MoDA's paths."""

import torch.nn.functional as F
from torch import Tensor, nn

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import Kernels
from longcarry.model.block import Statistics
from longcarry.model.moda import Heads, MoDA
from longcarry.model.positions import Positions
from longcarry.model.projection import project_apart
from longcarry.model.window import KVCache, Softmax


class Attention(nn.Module):
    def __init__(self, model: ModelConfig, kernels: Kernels, with_depth: bool, merged: bool = False) -> None:
        """`merged` makes one matrix product of all projections of the input. Only compiled code gains by that."""
        super().__init__()
        self.merged = merged
        self.head_dim = model.head_dim
        self.softmax = Softmax(kernels, model.window, model.softcap)
        width = model.hidden_size
        kv_width = model.num_key_value_heads * model.head_dim
        self.q_proj = nn.Linear(width, width, model.attention_bias)
        self.k_proj = nn.Linear(width, kv_width, model.attention_bias)
        self.v_proj = nn.Linear(width, kv_width, model.attention_bias)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.moda = MoDA(model, kernels, with_depth) if model.has_linear_path or with_depth else None

    def forward(
        self, x: Tensor, positions: Positions, cache: KVCache, sums: Tensor | None, earlier: Tensor | None
    ) -> tuple[Tensor, KVCache, Tensor | None, Statistics]:
        """`sums` is the state of MoDA's linear path, and `earlier` holds what its depth path attends to."""
        projected = self._projections(x)
        q, k, v = (part.unflatten(2, (-1, self.head_dim)) for part in projected[:3])
        heads = Heads(q, positions.rotation.apply(q), positions.rotation.apply(k), v)
        out, cache = cache.attend(heads, positions, self.softmax)
        statistics: Statistics = {}
        if self.moda is not None:
            gates = projected[3:]
            out, sums, statistics = self.moda(out, heads, gates, positions.resets, sums, earlier, positions.ring)
        return self.o_proj(out.flatten(2)), cache, sums, statistics

    def _projections(self, x: Tensor) -> list[Tensor]:
        """q, k and v, and then the logits of MoDA's gates."""
        linears = (self.q_proj, self.k_proj, self.v_proj)
        gates = self.moda.gates() if self.moda else []
        if self.merged:
            return project_apart(x, [(linear.weight, linear.bias) for linear in linears] + gates)
        return [linear(x) for linear in linears] + [F.linear(x, weight, bias) for weight, bias in gates]
