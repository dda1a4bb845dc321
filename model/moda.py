"""MoDA's two paths beside softmax attention, after GLADIUS. docs/model.md has the equations, under the same names."""

import torch
from torch import Tensor, nn

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import Kernels
from longcarry.model.block import Statistics, parameter, sample
from longcarry.model.projection import Projection, project


class MoDA(nn.Module):
    def __init__(self, model: ModelConfig, kernels: Kernels, with_depth: bool) -> None:
        super().__init__()
        assert model.moda
        self.kernels, self.softcap = kernels, model.softcap
        self.with_linear, self.with_depth = model.has_linear_path, with_depth
        width, heads = model.hidden_size, model.num_attention_heads
        if model.has_linear_path:
            self.W_alpha, self.b_alpha, self.s_lin = parameter(heads, width), parameter(heads), parameter(heads)
        if with_depth:
            depth_width = model.moda.depth_kv_heads * model.head_dim
            self.W_gamma, self.b_gamma, self.s_depth = parameter(heads, width), parameter(heads), parameter(heads)
            self.W_dk, self.W_dv = parameter(depth_width, width), parameter(depth_width, width)

    def gates(self) -> list[Projection]:
        """What `forward` needs of the layer's normalised input."""
        alpha: list[Projection] = [(self.W_alpha, self.b_alpha)] if self.with_linear else []
        return [*alpha, (self.W_gamma, self.b_gamma)] if self.with_depth else alpha

    def forward(
        self, logits: list[Tensor], soft: Tensor, q: Tensor, q_hat: Tensor, k_hat: Tensor, v: Tensor,
        starts: Tensor, sums: Tensor | None, u: Tensor | None,
    ) -> tuple[Tensor, Tensor | None, Statistics]:  # fmt: skip
        """Blend the paths into `soft` [B, T, H, d]. `sums` or the sources `u` [L, B, T, D] are None for no path."""
        wide = torch.promote_types(q.dtype, torch.float32)
        seq, statistics = soft.to(wide), {}
        if sums is not None:
            lin, sums = self.kernels.linear_attention(q_hat, k_hat, v, starts, sums)
            one_minus_alpha = torch.sigmoid(-logits[0].to(wide))
            blend = self.s_lin * one_minus_alpha
            seq = torch.lerp(seq, lin.to(wide), blend[..., None])
            statistics["linear_blend"] = sample(blend).mean((1, 2))
        if u is not None:
            kv = project(u, [(self.W_dk, None), (self.W_dv, None)]).unflatten(-1, (2, -1, q.shape[-1]))
            depth = self.kernels.depth_attention(q, kv, self.softcap)
            gamma = torch.sigmoid(logits[-1].to(wide))
            blend = self.s_depth * gamma
            seq = torch.lerp(seq, depth.to(wide), blend[..., None])
            statistics["depth_blend"] = sample(blend).mean((1, 2))
        return seq.to(q.dtype), sums, statistics
