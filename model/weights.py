"""Initial weights. Each follows from the seed or the source, and its own name, so it is the same on any ranks."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from longcarry.configs.pretrained import read_pretrained
from longcarry.configs.schema import DSRNConfig, ModelConfig
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
from longcarry.model.stored import StoredWeights

CONSTANTS = {"bias": 0.0, "b_alpha": 0.0, "b_gamma": -2.0, "s_lin": 1.0, "s_depth": 1.0, "norm": 1.0, "W_read": 0.0}

WeightOf = Callable[[str, Sequence[int]], Tensor]  # one whole fp32 tensor at a time, by name and shape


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


def _on_trained(source: StoredWeights, model: ModelConfig, seed: int, name: str, shape: Sequence[int]) -> Tensor:
    """The source's weight, or a new one that leaves its logits as they were."""
    if name in source:
        return source[name]
    attention, _, kind = name.partition(".moda.")
    if kind in ("s_lin", "s_depth"):
        return torch.zeros(tuple(shape))
    if kind in ("W_dk", "W_dv"):
        heads = source[f"{attention}.{kind[-1]}_proj.weight"].unflatten(0, (-1, model.head_dim))
        groups = shape[0] // model.head_dim
        return 0.1 * heads[torch.arange(groups) * len(heads) // groups].flatten(0, 1)  # each group's first head
    return initial_weight(model, seed, name, shape)


def first_weights(model: ModelConfig, seed: int) -> WeightOf:
    """The weights that a run begins with. A source is fetched and checked here, and read as it is asked for."""
    if model.init_from is None:
        return partial(initial_weight, model, seed)
    source = read_pretrained(model.init_from)
    source.check(model)
    stored = StoredWeights(source, shapes_of(source.model), tied=model.tie_word_embeddings)
    return partial(_on_trained, stored, model, seed)


def shapes_of(model: ModelConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in Decoder(model).named_parameters()}


def parameters_by_part(model: ModelConfig) -> Counter[str]:
    counts = Counter({"backbone": 0, "DSRN": 0, "MoDA": 0})
    for name, shape in shapes_of(model).items():
        counts[part_of(name)] += shape.numel()
    return counts


def assemble(model: ModelConfig, weight_of: WeightOf, execution: Execution | None = None) -> Decoder:
    """With no time or memory spent on weights that would be replaced."""
    with torch.device("meta"):
        decoder = Decoder(model, execution)
    for name, weight in decoder.named_parameters():
        torch.utils.swap_tensors(weight, nn.Parameter(weight_of(name, weight.shape)))  # in place, so a tie holds
    return decoder


@torch.no_grad()
def initialise(decoder: Decoder, seed: int) -> Decoder:
    """From the seed alone, whatever `init_from` says."""
    for name, weight in decoder.named_parameters():
        weight.copy_(initial_weight(decoder.config, seed, name, weight.shape))
    return decoder
