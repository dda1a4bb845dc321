"""torchao's fp8 for the rival, as torchao recommends it: one scale a tensor, on every large linear layer."""

from torch import nn

# A side of fewer values is too short for fp8 to repay its casts. At Qwen2-0.5B's shape, those are the keys and values.
SHORTEST_SIDE = 512


def use_fp8(model: nn.Module) -> None:
    """The head stays in bf16, since its products are inside Liger's loss. So do DSRN's and MoDA's bare matrices."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def is_large(module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Linear) and min(module.weight.shape) >= SHORTEST_SIDE

    settings = Float8LinearConfig(emulate=next(model.parameters()).is_cpu)
    convert_to_float8_training(model, module_filter_fn=is_large, config=settings)
