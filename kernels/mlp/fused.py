"""The MLP with SwiGLU inside its matrix products. Where the kernels do not apply, the library's products run."""

from typing import Any

import torch
from torch import Tensor

from longcarry.kernels.common.fp8 import Scaled
from longcarry.kernels.mlp import fp8, library, stacked
from longcarry.kernels.mlp.operators import gate_and_hidden, gate_and_up_gradients

Tiles = tuple[str, str]  # the names of the forward and the backward kernel's tile
LARGE = ("large", "large")
GENERATIONS = (9, 10)  # of GPUs with bulk copies and 227 KiB of shared memory for a program


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, W_gate: Tensor, W_up: Tensor, W_down: Tensor, tiles: Tiles) -> Tensor:
        gate, hidden = gate_and_hidden(x, stacked(W_gate, W_up), None, x.dtype, tiles[0])
        ctx.save_for_backward(x, W_gate, W_up, W_down, gate, hidden)
        ctx.tile_name = tiles[1]
        return hidden @ W_down.T

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, W_gate, W_up, W_down, gate, hidden = ctx.saved_tensors
        (d_both,) = gate_and_up_gradients(d_out, W_down, gate, hidden, None, ctx.tile_name)
        d_x = d_both @ torch.cat([W_gate, W_up])
        if not any(ctx.needs_input_grad[1:]):
            return d_x, None, None, None, None
        d_W_gate, d_W_up = (d_both.T @ x).chunk(2)
        return d_x, d_W_gate, d_W_up, d_out.T @ hidden, None


def applies(W_down: Tensor) -> bool:
    """The kernels need 16-bit values in rows that begin at multiples of 16 bytes."""
    width, inner = W_down.shape
    suits_device = not W_down.is_cuda or torch.cuda.get_device_capability(W_down.device)[0] in GENERATIONS
    return suits_device and W_down.dtype.itemsize == 2 and width % 8 == 0 and inner % 8 == 0


def mlp(x: Tensor, W_gate: Tensor, W_up: Tensor, W_down: Tensor, tiles: Tiles = LARGE) -> Tensor:
    if not applies(W_down):
        return library.mlp(x, W_gate, W_up, W_down)
    return _MLP.apply(x.flatten(0, -2), W_gate, W_up, W_down, tiles).view(x.shape)


def fp8_mlp(x: Tensor, W_gate: Tensor, W_up: Tensor, W_down: Tensor, tiles: Tiles = LARGE) -> Tensor:
    if not applies(W_down):
        return fp8.mlp(x, W_gate, W_up, W_down)

    def forward(x: Scaled, W_both: Scaled, dtype: torch.dtype) -> list[Tensor]:
        return gate_and_hidden(x.values, W_both.values.unflatten(0, (2, -1)), x.unit * W_both.unit, dtype, tiles[0])

    def backward(*tensors: Tensor) -> list[Tensor]:
        return gate_and_up_gradients(*tensors, tiles[1])

    return fp8.mlp(x, W_gate, W_up, W_down, fp8.Halves(forward, backward))
