"""MoDA's two paths beside softmax attention, after GLADIUS. docs/model.md has the equations, under the same names."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar, NamedTuple, override

import torch
from torch import Tensor, nn

from longcarry.configs.schema import MoDAConfig, ModelConfig
from longcarry.kernels.backends import Kernels
from longcarry.kernels.linear_attention.summary import added_sums
from longcarry.model.block import Statistics, accum_dtype_of, parameter, sample
from longcarry.model.initial import constant, normal
from longcarry.model.memory import LEAST_READ_OUT, Measured, Memory, Shapes, Weight, verdict
from longcarry.model.projection import Projection, project
from longcarry.model.ring import Ring, all_or_nothing

SUMS = "sums"  # the linear path's state
# By the bytes of a value. In bf16 a tile has 64 tokens on Hopper and 32 on earlier GPUs, so this lies between.
TOKENS_IN_A_TILE = {2: 48, 4: 16}


class Heads(NamedTuple):
    """A chunk's queries [B, T, H, d], and its keys and values [B, T, G, d]. A hat means that RoPE has been applied."""

    q: Tensor
    q_hat: Tensor
    k_hat: Tensor
    v: Tensor


class MoDA(nn.Module):
    """Both paths of one layer. It lies inside `Attention`, whose queries, keys and values it shares."""

    def __init__(self, model: ModelConfig, kernels: Kernels, with_depth: bool) -> None:
        super().__init__()
        assert model.moda
        self.kernels = kernels
        self.softcap = model.softcap
        self.with_linear = model.has_linear_path
        self.with_depth = with_depth
        width = model.hidden_size
        heads = model.num_attention_heads
        if self.with_linear:
            self.W_alpha = parameter(heads, width)
            self.b_alpha = parameter(heads)
            self.s_lin = parameter(heads)
        if self.with_depth:
            depth_width = model.moda.depth_kv_heads * model.head_dim
            self.W_gamma = parameter(heads, width)
            self.b_gamma = parameter(heads)
            self.s_depth = parameter(heads)
            self.W_dk = parameter(depth_width, width)
            self.W_dv = parameter(depth_width, width)

    def gates(self) -> list[Projection]:
        """The projections of the layer's normalised input that give `forward` its `gate_logits`."""
        gates: list[Projection] = []
        if self.with_linear:
            gates.append((self.W_alpha, self.b_alpha))
        if self.with_depth:
            gates.append((self.W_gamma, self.b_gamma))
        return gates

    def forward(
        self,
        soft: Tensor,
        heads: Heads,
        gate_logits: list[Tensor],
        starts: Tensor,
        sums: Tensor | None,
        u: Tensor | None,
        ring: Ring | None = None,
    ) -> tuple[Tensor, Tensor | None, Statistics]:
        """Blend the paths into `soft` [B, T, H, d]. `u` [L, B, T, D] holds the outputs of the earlier layers.

        `sums` is None without the linear path, and `u` without the depth path.
        """
        accum_dtype = accum_dtype_of(heads.q.dtype)
        seq = soft.to(accum_dtype)
        statistics = {}
        if sums is not None:
            lin, sums = self._linear_attention(heads, starts, sums, ring)
            one_minus_alpha = torch.sigmoid(-gate_logits[0].to(accum_dtype))
            blend = self.s_lin * one_minus_alpha
            seq = torch.lerp(seq, lin.to(accum_dtype), blend[..., None])
            statistics["linear_blend"] = sample(blend).mean((1, 2))
        if u is not None:
            kv = project(u, [(self.W_dk, None), (self.W_dv, None)])
            kv = kv.unflatten(-1, (2, -1, heads.q.shape[-1]))
            depth = self.kernels.depth_attention(heads.q, kv, self.softcap)
            gamma = torch.sigmoid(gate_logits[-1].to(accum_dtype))
            blend = self.s_depth * gamma
            seq = torch.lerp(seq, depth.to(accum_dtype), blend[..., None])
            statistics["depth_blend"] = sample(blend).mean((1, 2))
        return seq.to(heads.q.dtype), sums, statistics

    def _linear_attention(self, heads: Heads, starts: Tensor, sums: Tensor, ring: Ring | None) -> tuple[Tensor, Tensor]:
        attend = partial(self.kernels.linear_attention, heads.q_hat, heads.k_hat, heads.v, starts)
        if ring is None:
            return attend(sums)
        log_keep = all_or_nothing(~starts.any(1), sums.dtype).view(-1, 1, 1, 1)
        relayed = ring.recur(sums, log_keep, added_sums(heads.k_hat, heads.v, starts, sums.dtype))
        lin, _ = attend(relayed.entering)
        return lin, relayed.carried


# A path begins at full strength in a new model, and at none in a trained one, whose logits it must not change.
STRENGTH = Weight(constant(1), on_trained=lambda trained, shape: torch.zeros(tuple(shape)))
GATE = Weight(normal(), muon=False)  # it has one row for each head, which is too few for Muon


class _Path(Memory[MoDAConfig]):
    title = "MoDA"
    kind: ClassVar[str]

    @override
    def module_name(self, layer: int) -> str:
        return f"layers.{layer}.self_attn.moda"

    @override
    def state_key(self, name: str) -> str:
        return name

    def _saved_by_the_blend(self, value_bytes: int, compiled: bool) -> float:
        """Compiled code works the blend out again, where eager code keeps its fp32 operands."""
        in_fp32 = 4 // value_bytes
        streams = 2 if compiled else 2 * in_fp32 + 0.5
        return streams * self.model.hidden_size

    @override
    def health(self, measured: Measured) -> list[str]:
        blends = [abs(statistics[f"{self.kind}_blend"]) for statistics in measured.values()]
        faults = [] if max(blends) >= LEAST_READ_OUT else ["it is not read"]
        extent = f"{min(blends):.2%} to {max(blends):.2%}"
        return [f"MoDA's {self.kind} path: mean blend {extent} by layer: {verdict(faults)}"]

    @override
    def describe(self) -> str:
        return f"{self.kind} path"


class LinearPath(_Path):
    """Linear attention over the whole document so far."""

    kind = "linear"

    @override
    def layers(self) -> Sequence[int]:
        return range(self.model.num_hidden_layers)

    @override
    def weights(self, layer: int) -> dict[str, Weight]:
        return {"W_alpha": GATE, "b_alpha": Weight(constant(0)), "s_lin": STRENGTH}

    @override
    def state_shapes(self) -> Shapes:
        return {SUMS: [self.model.num_key_value_heads, self.model.head_dim + 1, self.model.head_dim]}

    @override
    def flops_per_token(self, layer: int, shapes: Shapes) -> float:
        heads = self.model.num_attention_heads + self.model.num_key_value_heads
        return super().flops_per_token(layer, shapes) + 6 * heads * self.model.head_dim**2

    @override
    def saved_values(self, layer: int, value_bytes: int, compiled: bool) -> float:
        keys_and_values = 2 * self.model.num_key_value_heads * self.model.head_dim
        sums_of_a_tile = 4 // value_bytes * math.prod(self.state_shapes()[SUMS])
        sums = sums_of_a_tile / TOKENS_IN_A_TILE[value_bytes]
        return self._saved_by_the_blend(value_bytes, compiled) + keys_and_values + sums


class DepthPath(_Path):
    """Each token's attention over its own earlier layers. It carries nothing from one token to the next."""

    kind = "depth"

    @override
    def layers(self) -> Sequence[int]:
        return range(1, self.model.num_hidden_layers)

    @override
    def weights(self, layer: int) -> dict[str, Weight]:
        attention = f"layers.{layer}.self_attn"
        return {
            "W_gamma": GATE,
            "b_gamma": Weight(constant(-2)),
            "s_depth": STRENGTH,
            "W_dk": Weight(normal(0.005), on_trained=partial(self._like, f"{attention}.k_proj.weight")),
            "W_dv": Weight(normal(0.005), on_trained=partial(self._like, f"{attention}.v_proj.weight")),
        }

    def _like(self, projection: str, trained: Callable[[str], Tensor], shape: Sequence[int]) -> Tensor:
        """A tenth of the trained projection. Each depth head takes the first trained head of its group."""
        trained_heads = trained(projection).unflatten(0, (-1, self.model.head_dim))
        count = self.options.depth_kv_heads
        firsts = torch.arange(count) * len(trained_heads) // count
        return 0.1 * trained_heads[firsts].flatten(0, 1)

    @override
    def state_shapes(self) -> Shapes:
        return {}

    @override
    def flops_per_token(self, layer: int, shapes: Shapes) -> float:
        gate = 6 * math.prod(shapes["W_gamma"])
        projections = 4 * (math.prod(shapes["W_dk"]) + math.prod(shapes["W_dv"]))  # their inputs take no gradient
        attention = 12 * self.model.hidden_size
        return gate + layer * (projections + attention)

    @override
    def saved_values(self, layer: int, value_bytes: int, compiled: bool) -> float:
        keys_and_values = layer * 2 * self.options.depth_kv_heads * self.model.head_dim
        return self._saved_by_the_blend(value_bytes, compiled) + keys_and_values
