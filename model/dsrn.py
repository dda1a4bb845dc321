"""The DSRN memory injector, after Echo-DSRN. docs/model.md has the equations, under the same names."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels.common.select import zero_where
from longcarry.model.block import Block, Execution, Statistics, parameter, sample
from longcarry.model.projection import project

MAX_SQUARED_ERROR = 10.0


class Injector(Block):
    def __init__(self, width: int, state_dim: int, execution: Execution) -> None:
        super().__init__(execution)
        self.norm = parameter(width)
        self.W_z, self.b_z = parameter(width, width), parameter(width)
        self.W_r, self.b_r = parameter(width, width), parameter(width)
        self.W_p = parameter(width, width)
        self.W_g, self.b_g = parameter(state_dim, width), parameter(state_dim)
        self.lambda_ = parameter(state_dim)
        self.W_m, self.b_m = parameter(state_dim, width), parameter(state_dim)
        self.W_read = parameter(width, state_dim)

    def compute(self, x: Tensor, starts: Tensor, h_0: Tensor, c_0: Tensor) -> tuple[Tensor, Tensor, Tensor, Statistics]:
        """Takes the residual stream x [B, T, D] and the two states before it; returns them as they are after."""
        scan, wide = self.execution.kernels.gated_scan, h_0.dtype
        n = self.execution.kernels.rms_norm(x, self.norm, 1e-6)
        z_and_r = project(n, [(self.W_z, None), (self.W_r, self.b_r)])
        h, h_last = scan(z_and_r, self.b_z.to(wide), starts, h_0, None, None)

        h_before = zero_where(starts[..., None], torch.cat([h_0[:, None].to(h.dtype), h[:, :-1]], 1))
        # hardtanh is the clamp, with a gradient that a CPU takes in one pass.
        e = F.hardtanh((x.to(wide) - F.linear(h_before, self.W_p)).square(), -1, MAX_SQUARED_ERROR).mean(-1)

        g_and_m = project(h, [(self.W_g, None), (self.W_m, self.b_m)])
        b_g, sensitivity = self.b_g.to(wide), F.softplus(self.lambda_.to(wide))
        c, c_last = scan(g_and_m, b_g, starts, c_0, e, sensitivity)

        read = F.linear(c, self.W_read)
        if not self.training:  # decoding, where the statistics would cost as much as the equations
            return x + read, h_last, c_last, {}
        logit = sample(g_and_m[..., : len(b_g)]) + b_g.detach() + sample(e)[..., None] * sensitivity.detach()
        size = (sample(read).norm(dim=-1) / sample(x).norm(dim=-1)).mean(1)
        return x + read, h_last, c_last, _statistics(sample(h), sample(c), sample(e), logit) | {"read_out": size}


def _statistics(h: Tensor, c: Tensor, e: Tensor, logit: Tensor) -> Statistics:
    decay = F.softplus(logit).mean(1)  # -log(1 - g), by channel
    return {
        "h_norm": h.norm(dim=-1).mean(1),
        "c_norm": c.norm(dim=-1).mean(1),
        "gate": logit.sigmoid().mean((1, 2)),
        "half_life": math.log(2) / decay.log().mean(1).exp(),
        "surprise": e.mean(1),
    }
