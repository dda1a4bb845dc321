"""One Qwen2 layer. Its weights have Qwen2's names."""

from typing import Any

import torch
from torch import Tensor, nn

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import PORTABLE, Kernels
from longcarry.model.attention import Attention
from longcarry.model.block import Block, Execution, Statistics
from longcarry.model.positions import Positions
from longcarry.model.window import KVCache


class Norm(nn.RMSNorm):
    eps: float

    def __init__(self, model: ModelConfig, kernels: Kernels) -> None:
        super().__init__(model.hidden_size, model.rms_norm_eps)
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, kernels: Kernels = PORTABLE) -> None:
        super().__init__()
        self.kernels = kernels
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.kernels.mlp is PORTABLE.mlp:  # then it goes through the modules, which adapters such as LoRA replace
            return self.down_proj(self.kernels.swiglu(self.gate_proj(x), self.up_proj(x)))
        return self.kernels.mlp(x, self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight)


class Layer(Block):
    def __init__(self, model: ModelConfig, execution: Execution, with_depth: bool) -> None:
        super().__init__(execution)
        self.input_layernorm = Norm(model, execution.kernels)
        self.self_attn = Attention(model, execution.kernels, with_depth, merged=execution.compiled)
        self.post_attention_layernorm = Norm(model, execution.kernels)
        self.mlp = MLP(model.hidden_size, model.intermediate_size, execution.kernels)

    def forward(
        self, x: Tensor, positions: Positions, cache: KVCache, sums: Tensor | None, earlier: Tensor | None
    ) -> Any:
        if self.execution.compiled and earlier is not None:
            torch._dynamo.maybe_mark_dynamic(earlier, 0)  # so that layers of every depth share one graph
        return super().forward(x, positions, cache, sums, earlier)

    def compute(
        self, x: Tensor, positions: Positions, cache: KVCache, sums: Tensor | None, earlier: Tensor | None
    ) -> tuple[Tensor, KVCache, Tensor | None, Statistics]:
        attended, cache, sums, statistics = self.self_attn(self.input_layernorm(x), positions, cache, sums, earlier)
        x = x + attended
        x = x + self.mlp(self.post_attention_layernorm(x))
        return x, cache, sums, statistics
