"""Small trained models as others publish them, and exports of our own."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from longcarry.data.tokenizer import BYTES
from longcarry.launch.saved import vocabulary_of
from longcarry.model.audit import logits_in_chunks
from longcarry.model.hub.export import write_export

SIZES = {
    "vocab_size": 264,  # more rows than the bytes tokenizer has tokens
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
BOTH = ["model.dsrn={stride: 2, state_dim: 8, half_life: [1, 64]}", "model.moda={}"]


@torch.no_grad()
def random_model(kind="qwen2", **changes):
    """Of transformers' own, with no bias at 0 and no norm at 1."""
    rope = {"rope_type": "default", "rope_theta": 500.0}
    fields = SIZES | {"max_position_embeddings": 96, "rms_norm_eps": 1e-3, "rope_parameters": rope} | changes
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **fields)).eval()
    for weight in model.parameters():
        weight.add_(0.15 * torch.randn_like(weight))
    return model


def edit_config(folder, *dropped, **changes):
    fields = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: fields[key] for key in fields if key not in dropped}))


def export(decoder, folder, **options):
    weights = decoder.state_dict()
    write_export(folder, decoder.config, lambda name, _: weights[name].cpu(), vocabulary_of(BYTES), "", **options)
    return folder


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def random_tokens(*shape, seed=0):
    return torch.randint(SIZES["vocab_size"], shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits_of(decoder, tokens):
    """Each row as one document, on the path that training takes."""
    return logits_in_chunks(decoder, tokens, (torch.arange(tokens.shape[1]) == 0).expand_as(tokens))
