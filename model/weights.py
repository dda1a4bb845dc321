"""Initial weights. Each follows from its name, and the seed or the trained model, so all ranks agree on it."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from longcarry.configs.pretrained import read_pretrained
from longcarry.configs.schema import ModelConfig
from longcarry.model.block import Execution
from longcarry.model.claims import BACKBONE, claims_of
from longcarry.model.decoder import Decoder
from longcarry.model.injector_checks import require_no_read_out
from longcarry.model.stored import StoredWeights

WeightOf = Callable[[str, Sequence[int]], Tensor]  # gives one whole fp32 tensor at a time, by name and shape


def initial_weight(model: ModelConfig, seed: int, name: str, shape: Sequence[int]) -> Tensor:
    """In fp32, on the CPU."""
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest))
    weight = torch.empty(tuple(shape), dtype=torch.float32)
    return claims_of(model)[name].weight.initial(weight, generator)


def _on_trained(trained: StoredWeights, model: ModelConfig, seed: int, name: str, shape: Sequence[int]) -> Tensor:
    """The trained model's weight, or a new one that leaves its logits as they were."""
    if name in trained:
        return trained[name]
    if on_trained := claims_of(model)[name].weight.on_trained:
        return on_trained(trained.__getitem__, shape)
    return initial_weight(model, seed, name, shape)


def first_weights(model: ModelConfig, seed: int) -> WeightOf:
    """The weights that a run begins with. A trained model is fetched and checked here, and read as it is asked for."""
    if model.init_from is None:
        return partial(initial_weight, model, seed)
    source = read_pretrained(model.init_from)
    source.check(model)
    trained = StoredWeights(source, shapes_of(source.model), tied=model.tie_word_embeddings)
    weight_of = partial(_on_trained, trained, model, seed)
    require_no_read_out(model, model.memories.keys() - source.model.memories.keys(), weight_of)
    return weight_of


def shapes_of(model: ModelConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: weight.shape for name, weight in Decoder(model).named_parameters()}


def parameters_by_part(model: ModelConfig) -> Counter[str]:
    """How many the backbone has, and each memory."""
    counts = Counter({BACKBONE: 0, "DSRN": 0, "MoDA": 0})
    claims = claims_of(model)
    for name, shape in shapes_of(model).items():
        counts[claims[name].owner] += shape.numel()
    return counts


def assemble(model: ModelConfig, weight_of: WeightOf, execution: Execution | None = None) -> Decoder:
    """A decoder with the given weights. No time or memory is spent on weights that would be replaced."""
    with torch.device("meta"):
        decoder = Decoder(model, execution)
    for name, weight in decoder.named_parameters():
        # This swaps in place, so a tied head stays tied.
        torch.utils.swap_tensors(weight, nn.Parameter(weight_of(name, weight.shape), weight.requires_grad))
    return decoder


@torch.no_grad()
def initialise(decoder: Decoder, seed: int) -> Decoder:
    """From the seed alone, whatever `init_from` says."""
    for name, weight in decoder.named_parameters():
        weight.copy_(initial_weight(decoder.config, seed, name, weight.shape))
    return decoder
