"""Initial weights. Each is a function of the seed and its own name, so it is the same on any layout of ranks."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from longcarry.configs.schema import DSRNConfig, ModelConfig
from longcarry.model.decoder import Decoder

CONSTANTS = {"bias": 0.0, "b_alpha": 0.0, "b_gamma": -2.0, "s_lin": 1.0, "s_depth": 1.0, "norm": 1.0, "W_read": 0.0}


def part_of(name: str) -> str:
    return "DSRN" if name.startswith("injectors.") else "MoDA" if ".moda." in name else "backbone"


def initial_weight(model: ModelConfig, seed: int, name: str, shape: Sequence[int]) -> Tensor:
    """In fp32, on the CPU."""
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest))
    weight, kind = torch.empty(tuple(shape), dtype=torch.float32), name.rpartition(".")[2]
    if kind in CONSTANTS:
        return weight.fill_(CONSTANTS[kind])
    if name.endswith("norm.weight"):
        return weight.fill_(1.0)
    if model.dsrn and part_of(name) == "DSRN":
        return _injector_weight(model.dsrn, kind, weight, model.hidden_size, generator)
    return weight.normal_(0, 0.005 if kind in ("W_dk", "W_dv") else 0.02, generator=generator)


def _injector_weight(dsrn: DSRNConfig, kind: str, weight: Tensor, width: int, generator: torch.Generator) -> Tensor:
    if kind == "W_p":
        return torch.nn.init.orthogonal_(weight, 0.1, generator)
    if kind == "lambda_":
        return weight.fill_(-4.0 if dsrn.half_life else 0.0)
    if kind == "b_g":
        if dsrn.half_life is None:
            return weight.fill_(dsrn.gate_bias_init)
        shortest, longest = map(math.log, dsrn.half_life)
        decay = math.log(2) / torch.linspace(shortest, longest, len(weight), dtype=torch.float64).exp()
        return weight.copy_(decay + torch.log(-torch.expm1(-decay)))  # softplus(b_g) = -log(1 - g) = decay
    return weight.uniform_(-(width**-0.5), width**-0.5, generator=generator)  # as nn.Linear


def first_weights(model: ModelConfig, seed: int) -> Callable[[str, Sequence[int]], Tensor]:
    """The weights that a run begins with, one at a time, by name and shape."""
    return partial(initial_weight, model, seed)


@torch.no_grad()
def initialise(decoder: Decoder, seed: int) -> Decoder:
    for name, weight in decoder.named_parameters():
        weight.copy_(initial_weight(decoder.config, seed, name, weight.shape))
    return decoder
