"""A quick search for leaks, for whoever changes the architecture."""

import torch
from torch import Tensor

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.checks import relative_error
from longcarry.model.decoder import Decoder
from longcarry.model.state import State
from longcarry.model.weights import initialise

TOLERANCE = 1e-9  # in fp64, so that even a faint leak stands out


def reduced(model: ModelConfig) -> ModelConfig:
    """Small, with the same switches."""
    groups = 4 if model.num_key_value_heads == model.num_attention_heads else 2
    heads = {"num_attention_heads": 4, "num_key_value_heads": groups, "num_hidden_layers": 4}
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "window": 16, "sinks": min(model.sinks, 4)}
    dsrn = model.dsrn and model.dsrn.model_copy(update={"stride": 2, "state_dim": 16})
    moda = model.moda and model.moda.model_copy(update={"depth_kv_heads": 2})
    return model.model_copy(update=heads | sizes | {"dsrn": dsrn, "moda": moda})


@torch.no_grad()
def randomise_weights(decoder: Decoder) -> Decoder:
    """Weights under which every path matters. At the true initial ones DSRN is invisible, and hides any leak."""
    generator = torch.Generator().manual_seed(1)
    for weight in initialise(decoder, seed=0).parameters():
        spread = 0.7 * weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.2
        weight.add_(spread * torch.randn(weight.shape, generator=generator))
    return decoder


def logits_in_chunks(model: Decoder, tokens: Tensor, starts: Tensor, sizes: int | list[int] | None = None) -> Tensor:
    """From zero state. Gradients flow through the carried state."""
    state, logits = State.zeros(model.config, len(tokens), model.norm.weight.dtype, tokens.device), []
    for chunk in zip(*(x.split(sizes or tokens.shape[1], 1) for x in (tokens, starts)), strict=True):
        output = model(*chunk, state)
        logits.append(output.logits)
        state = output.state
    return torch.cat(logits, 1)


@torch.no_grad()
def audit(config: ModelConfig) -> dict[str, float]:
    """By guarantee, the worst relative error in any token's logits."""
    model = randomise_weights(Decoder(reduced(config))).double()
    lengths = [1, 70, 1, 2, 63]
    tokens = torch.randint(model.config.vocab_size, (1, sum(lengths)), generator=torch.Generator().manual_seed(0))
    starts = torch.cat([torch.arange(length) == 0 for length in lengths])[None]
    whole = logits_in_chunks(model, tokens, starts)

    def error(logits: Tensor) -> float:
        return max(map(relative_error, logits[0], whole[0]))

    documents = zip(tokens.split(lengths, 1), starts.split(lengths, 1), strict=True)
    return {
        "causal": max(error(logits_in_chunks(model, tokens[:, :end], starts[:, :end])) for end in (2, 30, 65, 100)),
        "isolated": error(torch.cat([logits_in_chunks(model, *document) for document in documents], 1)),
        "cut-invariant": max(error(logits_in_chunks(model, tokens, starts, size)) for size in (1, 7, 64)),
    }
