"""The MLPs' matrix products in fp8, through torchao. Weights, gradients and checkpoints stay as they are."""

import copy
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.checks import relative_error
from longcarry.model.decoder import MLP

TOLERANCE = 0.2  # rounding to fp8 alone gives about 0.1


def use_fp8(model: nn.Module, device: torch.device) -> None:
    """Forward, each token has its own scale, or other tokens would change its logits.

    Backward, each tensor has one. Scales by row and by column would move more bytes than fp8 saves time for.
    Powers of two round alike however the tokens are grouped into micro-batches.
    """
    from torchao.float8 import CastConfig, Float8LinearConfig, ScalingGranularity, convert_to_float8_training

    by_row = CastConfig(scaling_granularity=ScalingGranularity.AXISWISE)
    settings = Float8LinearConfig(
        cast_config_input=by_row,
        cast_config_weight=by_row,
        cast_config_input_for_grad_weight=CastConfig(),
        cast_config_weight_for_grad_input=CastConfig(),
        round_scales_to_power_of_2=True,
        emulate=device.type == "cpu",
    )
    for mlp in [module for module in model.modules() if isinstance(module, MLP)]:
        convert_to_float8_training(mlp, config=settings)


def fp8_fault(model: ModelConfig, device: torch.device, compiled: bool) -> str | None:
    """Why fp8 cannot be used here. It compares one MLP of the run's widths with itself in bf16."""
    if find_spec("torchao") is None:
        return "it needs torchao: pip install torchao"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        return f"an {torch.cuda.get_device_name(device)} has no fp8 arithmetic"
    plain = MLP(model.hidden_size, model.intermediate_size).to(device, torch.bfloat16)
    use_fp8(narrow := copy.deepcopy(plain), device)
    if compiled:
        narrow.compile(fullgraph=True, dynamic=False)
    x, cotangent = torch.randn(2, 256, model.hidden_size, dtype=torch.bfloat16, device=device)

    def results(mlp: MLP) -> list[Tensor]:
        out = mlp(leaf := x.clone().requires_grad_())
        return [out, *torch.autograd.grad(out, [leaf, *mlp.parameters()], cotangent)]

    worst = max(map(relative_error, results(narrow), results(plain)))
    return f"it is off by {worst:.2f}, where {TOLERANCE} is allowed" if worst > TOLERANCE else None
