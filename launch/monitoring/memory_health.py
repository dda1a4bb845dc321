"""Whether each memory is alive, from a step's measurements."""

from collections.abc import Mapping

from longcarry.configs.schema import ModelConfig
from longcarry.model.memories import memories_of


def memory_health(model: ModelConfig, values: Mapping[str, float]) -> list[str]:
    """Lines for the log. `values` holds each statistic as MEMORY/STATISTIC/LAYER."""
    lines = []
    for memory in memories_of(model):
        measured: dict[int, dict[str, float]] = {layer: {} for layer in memory.layers()}
        for key, value in values.items():
            owner, _, rest = key.partition("/")
            statistic, _, layer = rest.rpartition("/")
            if owner == memory.name and layer.isdecimal() and int(layer) in measured:
                measured[int(layer)][statistic] = value
        lines += memory.health(measured)
    return lines
