"""The matrix products that a token needs, from which MFU is worked out."""

import math

from longcarry.configs.schema import ModelConfig
from longcarry.model.claims import EMBEDDING, claims_of
from longcarry.model.memories import memories_of
from longcarry.model.memory import Shapes


def flops_per_token(model: ModelConfig, shapes: Shapes, attended_keys: float, frozen: bool = False) -> float:
    """Forward and backward. Recomputed activations and masked keys do not count."""
    by_parameter = 4 if frozen else 6  # a frozen matrix needs no gradient of its own
    total = 12.0 * model.num_hidden_layers * model.hidden_size * attended_keys
    for name, claim in claims_of(model).items():
        is_only_looked_up = name == EMBEDDING and not model.tie_word_embeddings
        if claim.memory is None and len(shapes[name]) == 2 and not is_only_looked_up:
            total += by_parameter * math.prod(shapes[name])
    for memory in memories_of(model):
        for layer in memory.layers():
            own = {name: shapes[f"{memory.module_name(layer)}.{name}"] for name in memory.weights(layer)}
            total += memory.flops_per_token(layer, own)
    return total
