"""MoDA's two paths beside softmax attention, after GLADIUS. docs/model.md has the equations, under the same names."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import Kernels
from longcarry.model.block import Statistics, parameter, sample


class MoDA(nn.Module):
    def __init__(self, model: ModelConfig, kernels: Kernels, with_depth: bool) -> None:
        super().__init__()
        assert model.moda
        self.kernels, self.softcap = kernels, model.softcap
        width, heads = model.hidden_size, model.num_attention_heads
        if model.has_linear_path:
            self.W_alpha, self.b_alpha, self.s_lin = parameter(heads, width), parameter(heads), parameter(heads)
        if with_depth:
            depth_width = model.moda.depth_kv_heads * model.head_dim
            self.W_gamma, self.b_gamma, self.s_depth = parameter(heads, width), parameter(heads), parameter(heads)
            self.W_dk, self.W_dv = parameter(depth_width, width), parameter(depth_width, width)

    def forward(
        self, x: Tensor, soft: Tensor, q: Tensor, q_hat: Tensor, k_hat: Tensor, v: Tensor,
        starts: Tensor, sums: Tensor | None, u: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Statistics]:  # fmt: skip
        """Blend the paths into `soft` [B, T, H, d]. `sums` or the sources `u` [L, B, T, D] are None for no path."""
        wide = torch.promote_types(x.dtype, torch.float32)
        seq, statistics = soft.to(wide), {}
        if sums is not None:
            lin, sums = self.kernels.linear_attention(q_hat, k_hat, v, starts, sums)
            one_minus_alpha = torch.sigmoid(-F.linear(x, self.W_alpha, self.b_alpha).to(wide))
            blend = self.s_lin * one_minus_alpha
            seq = torch.lerp(seq, lin.to(wide), blend[..., None])
            statistics["linear_blend"] = sample(blend).mean((1, 2))
        if u is not None:
            keys, values = (F.linear(u, W).unflatten(-1, (-1, q.shape[-1])) for W in (self.W_dk, self.W_dv))
            depth = self.kernels.depth_attention(q, keys, values, self.softcap)
            gamma = torch.sigmoid(F.linear(x, self.W_gamma, self.b_gamma).to(wide))
            blend = self.s_depth * gamma
            seq = torch.lerp(seq, depth.to(wide), blend[..., None])
            statistics["depth_blend"] = sample(blend).mean((1, 2))
        return seq.to(x.dtype), sums, statistics
