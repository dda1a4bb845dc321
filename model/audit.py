"""A quick search for leaks, for whoever changes the architecture."""

import torch
from torch import Tensor

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.checks import relative_error
from longcarry.model.decoder import Decoder
from longcarry.model.state import State
from longcarry.model.weights import initialise

TOLERANCE = 1e-9  # the audit runs in fp64, so that even a faint leak stands out
DOCUMENT_LENGTHS = [1, 70, 1, 2, 63]


def reduced(model: ModelConfig) -> ModelConfig:
    """A small model with the same memories."""
    shape: dict[str, object] = {
        "vocab_size": 64,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "window": 16,
        "sinks": min(model.sinks, 4),
        "dsrn": model.dsrn and model.dsrn.model_copy(update={"state_dim": 16}),
    }
    if not model.memories:  # the options of a user's memory may suit only the real width and heads
        shares_heads = model.num_key_value_heads < model.num_attention_heads
        shape |= {
            "hidden_size": 32,
            "num_attention_heads": 4,
            "num_key_value_heads": 2 if shares_heads else 4,
            "moda": model.moda and model.moda.model_copy(update={"depth_kv_heads": 2}),
        }
    return model.model_copy(update=shape).with_stride(2)


@torch.no_grad()
def randomise_weights(decoder: Decoder) -> Decoder:
    """Weights under which every path matters. At its true initial ones a memory adds nothing, which hides any leak."""
    generator = torch.Generator().manual_seed(1)
    for weight in initialise(decoder, seed=0).parameters():
        spread = 0.7 * weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.2
        weight.add_(spread * torch.randn(weight.shape, generator=generator))
    return decoder


def logits_in_chunks(model: Decoder, tokens: Tensor, starts: Tensor, sizes: int | list[int] | None = None) -> Tensor:
    """From zero state. Gradients flow through the carried state."""
    sizes = sizes or tokens.shape[1]
    state = State.zeros(model.config, len(tokens), model.norm.weight.dtype, tokens.device)
    logits = []
    for chunk_tokens, chunk_starts in zip(tokens.split(sizes, 1), starts.split(sizes, 1), strict=True):
        output = model(chunk_tokens, chunk_starts, state)
        logits.append(output.logits)
        state = output.state
    return torch.cat(logits, 1)


@torch.no_grad()
def audit(config: ModelConfig) -> dict[str, float]:
    """By guarantee, the worst relative error in any token's logits."""
    model = randomise_weights(Decoder(reduced(config))).double()
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, sum(DOCUMENT_LENGTHS)), generator=generator)
    starts = torch.cat([torch.arange(length) == 0 for length in DOCUMENT_LENGTHS])[None]
    whole = logits_in_chunks(model, tokens, starts)

    def error(logits: Tensor) -> float:
        return max(map(relative_error, logits[0], whole[0]))

    cut_short = [logits_in_chunks(model, tokens[:, :end], starts[:, :end]) for end in (2, 30, 65, 100)]
    documents = zip(tokens.split(DOCUMENT_LENGTHS, 1), starts.split(DOCUMENT_LENGTHS, 1), strict=True)
    each_alone = torch.cat([logits_in_chunks(model, *document) for document in documents], 1)
    beside_another_row = logits_in_chunks(model, torch.cat([tokens, tokens.flip(1)]), starts.repeat(2, 1))
    in_chunks = [logits_in_chunks(model, tokens, starts, size) for size in (1, 7, 64)]
    return {
        "causal": max(map(error, cut_short)),
        "isolated": max(error(each_alone), error(beside_another_row)),
        "cut-invariant": max(map(error, in_chunks)),
    }
