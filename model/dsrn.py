"""The DSRN memory, after Echo-DSRN. docs/model.md has the equations, under the same names."""

import math
from collections.abc import Mapping
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.configs.schema import DSRNConfig
from longcarry.model.block import Execution, Statistics, parameter, sample
from longcarry.model.initial import constant, orthogonal, uniform
from longcarry.model.memory import (
    LEAST_READ_OUT,
    InjectedMemory,
    Injector,
    Measured,
    MemoryState,
    Shapes,
    Weight,
    verdict,
)
from longcarry.model.projection import project
from longcarry.model.ring import Ring, scan_in

MAX_SQUARED_ERROR = 10.0
NORM_EPS = 1e-6
LEAST_NORM = 1e-3
LEAST_HALF_LIFE = 2.0


class DSRNInjector(Injector):
    def __init__(self, width: int, state_dim: int, execution: Execution) -> None:
        super().__init__(execution)
        self.norm = parameter(width)
        self.W_z = parameter(width, width)
        self.b_z = parameter(width)
        self.W_r = parameter(width, width)
        self.b_r = parameter(width)
        self.W_p = parameter(width, width)
        self.W_g = parameter(state_dim, width)
        self.b_g = parameter(state_dim)
        self.lambda_ = parameter(state_dim)
        self.W_m = parameter(state_dim, width)
        self.b_m = parameter(state_dim)
        self.W_read = parameter(width, state_dim)

    @override
    def mix(
        self, x: Tensor, starts: Tensor, state: MemoryState, ring: Ring | None = None
    ) -> tuple[Tensor, MemoryState, Statistics]:
        kernels = self.execution.kernels
        accum_dtype = state["h"].dtype

        # The fast state.
        n = kernels.rms_norm(x, self.norm, NORM_EPS)
        z_and_r = project(n, [(self.W_z, None), (self.W_r, self.b_r)])
        h, fast = scan_in(ring, kernels.gated_scan, z_and_r, self.b_z.to(accum_dtype), starts, state["h"])

        # The surprise: how badly the fast state predicted this token.
        h_before = torch.cat([fast.entering[:, None].to(h.dtype), h[:, :-1]], 1)
        h_before = h_before.masked_fill(starts[..., None], 0)
        error = x.to(accum_dtype) - F.linear(h_before, self.W_p)
        e = error.square().clamp(max=MAX_SQUARED_ERROR).mean(-1)

        # The slow state, whose gate the surprise opens.
        g_and_m = project(h, [(self.W_g, None), (self.W_m, self.b_m)])
        b_g = self.b_g.to(accum_dtype)
        sensitivity = F.softplus(self.lambda_.to(accum_dtype))
        c, slow = scan_in(ring, kernels.gated_scan, g_and_m, b_g, starts, state["c"], e, sensitivity)

        read = F.linear(c, self.W_read)
        next_state = {"h": fast.carried, "c": slow.carried}
        if not self.training:  # in decoding, the statistics would cost as much as the equations
            return read, next_state, {}
        gate_logit = sample(g_and_m[..., : len(b_g)]) + b_g.detach() + sample(e)[..., None] * sensitivity.detach()
        return read, next_state, _statistics(sample(h), sample(c), sample(e), gate_logit)


def _statistics(h: Tensor, c: Tensor, e: Tensor, gate_logit: Tensor) -> Statistics:
    decay = F.softplus(gate_logit).mean(1)  # -log(1 - g), by channel
    return {
        "h_norm": h.norm(dim=-1).mean(1),
        "c_norm": c.norm(dim=-1).mean(1),
        "gate": gate_logit.sigmoid().mean((1, 2)),
        "half_life": math.log(2) / decay.log().mean(1).exp(),
        "surprise": e.mean(1),
    }


class DSRN(InjectedMemory[DSRNConfig]):
    title = "DSRN"

    @override
    def build(self, execution: Execution) -> DSRNInjector:
        return DSRNInjector(self.model.hidden_size, self.options.state_dim, execution)

    @override
    def injector_key(self, layer: int) -> str:
        return str(layer)

    @override
    def weights(self, layer: int) -> dict[str, Weight]:
        like_linear = Weight(uniform(self.model.hidden_size**-0.5))  # as nn.Linear begins
        return {
            "norm": Weight(constant(1)),
            "W_z": like_linear,
            "b_z": like_linear,
            "W_r": like_linear,
            "b_r": like_linear,
            "W_p": Weight(orthogonal(gain=0.1)),
            "W_g": like_linear,
            "b_g": Weight(self._initial_gate_bias),
            "lambda_": Weight(constant(-4 if self.options.half_life else 0)),
            "W_m": like_linear,
            "b_m": like_linear,
            "W_read": Weight(constant(0)),
        }

    def _initial_gate_bias(self, weight: Tensor, generator: torch.Generator) -> Tensor:
        if self.options.half_life is None:
            return weight.fill_(self.options.gate_bias_init)
        shortest, longest = map(math.log, self.options.half_life)
        half_lives = torch.linspace(shortest, longest, len(weight), dtype=torch.float64).exp()
        decay = math.log(2) / half_lives
        # This inverts decay = -log(1 - g) = softplus(b_g).
        return weight.copy_(decay + torch.log(-torch.expm1(-decay)))

    @override
    def state_shapes(self) -> Shapes:
        return {"h": [self.model.hidden_size], "c": [self.options.state_dim]}

    @override
    def state_key(self, name: str) -> str:
        return name

    @override
    def saved_values(self, layer: int, value_bytes: int, compiled: bool) -> float:
        streams = 6 if compiled else 8
        return streams * self.model.hidden_size + 3 * self.options.state_dim

    @override
    def health(self, measured: Measured) -> list[str]:
        return [f"memory after layer {layer}: {_health(statistics)}" for layer, statistics in measured.items()]

    @override
    def describe(self) -> str:
        return f"a slow state of {self.options.state_dim:,} after every {self.stride} layers"


def _health(statistics: Mapping[str, float]) -> str:
    h_norm = statistics["h_norm"]
    c_norm = statistics["c_norm"]
    half_life = statistics["half_life"]
    read_out = statistics["read_out"]
    # Each condition is false for a NaN too.
    is_free_of = {
        "its state is empty": min(h_norm, c_norm) >= LEAST_NORM,
        "it forgets at once": half_life >= LEAST_HALF_LIFE,
        "it is not read": read_out >= LEAST_READ_OUT,
    }
    faults = [fault for fault, is_free in is_free_of.items() if not is_free]
    return (
        f"|h| {h_norm:.3g}, |c| {c_norm:.3g}, half-life {half_life:.3g} tokens, "
        f"read-out {read_out:.2%} of the stream: {verdict(faults)}"
    )
