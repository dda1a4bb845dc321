"""Who owns each parameter, and how it begins and learns. Nothing else in longcarry reads meaning into a name."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from longcarry.configs.errors import UserError
from longcarry.configs.schema import ModelConfig
from longcarry.model.initial import constant, normal
from longcarry.model.memories import memories_of
from longcarry.model.memory import Memory, Weight

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"
BACKBONE = "backbone"


class Claim(NamedTuple):
    weight: Weight
    memory: Memory[Any] | None  # None for the backbone

    @property
    def owner(self) -> str:
        return self.memory.title if self.memory else BACKBONE

    def learns(self, backbone_is_frozen: bool) -> bool:
        return self.weight.learns if self.memory else not backbone_is_frozen

    def suits_muon(self, shape: Sequence[int]) -> bool:
        return self.weight.muon and len(shape) == 2

    def decays(self, shape: Sequence[int]) -> bool:
        return self.weight.decay and len(shape) > 1


@cache
def claims_of(model: ModelConfig) -> Mapping[str, Claim]:
    """By the parameter's name in the `Decoder`."""
    claims = {name: Claim(weight, None) for name, weight in _backbone(model)}
    for memory in memories_of(model):
        for layer in memory.layers():
            for name, weight in memory.weights(layer).items():
                claims[f"{memory.module_name(layer)}.{name}"] = Claim(weight, memory)
    return claims


def _backbone(model: ModelConfig) -> Iterator[tuple[str, Weight]]:
    table = Weight(normal(), muon=False)
    matrix = Weight(normal())
    norm = Weight(constant(1))
    bias = Weight(constant(0))
    yield EMBEDDING, table
    for index in range(model.num_hidden_layers):
        layer = f"layers.{index}"
        yield f"{layer}.input_layernorm.weight", norm
        for projection in ("q_proj", "k_proj", "v_proj"):
            yield f"{layer}.self_attn.{projection}.weight", matrix
            if model.attention_bias:
                yield f"{layer}.self_attn.{projection}.bias", bias
        yield f"{layer}.self_attn.o_proj.weight", matrix
        yield f"{layer}.post_attention_layernorm.weight", norm
        for projection in ("gate_proj", "up_proj", "down_proj"):
            yield f"{layer}.mlp.{projection}.weight", matrix
    yield "norm.weight", norm
    if not model.tie_word_embeddings:
        yield HEAD, table


def require_claimed(decoder: nn.Module, model: ModelConfig) -> None:
    """A tensor that nobody describes would be initialised, frozen or exported wrongly, and without a sign."""
    claims = claims_of(model)
    parameters = dict(decoder.named_parameters())
    for name in parameters:
        if name not in claims:
            raise UserError(f"nobody claims the parameter {name}; list it in its memory's weights()")
    for name, claim in claims.items():
        if name not in parameters:
            raise UserError(f"{claim.owner} lists {name} in its weights(), but its module has no such parameter")
        if claim.weight.learns and not parameters[name].requires_grad:
            raise UserError(f"{name} has requires_grad=False; to keep it fixed, give its Weight learns=False")
    for module_name, module in decoder.named_modules():
        attributes = vars(module) | dict(module.named_buffers(recurse=False))
        for name, value in attributes.items():
            if name != "_buffers" and any(map(_is_plain_tensor, tree_leaves(value))):
                raise UserError(
                    f"{module_name}.{name} holds a tensor that is not a parameter, which no checkpoint or export would "
                    "keep. Make a constant inside mix(), or as a parameter whose Weight has learns=False"
                )


def _is_plain_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
