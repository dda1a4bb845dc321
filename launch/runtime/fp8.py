"""The MLPs' matrix products in fp8, through torchao. Weights, gradients and checkpoints stay as they are."""

from importlib.util import find_spec

import torch
from torch import nn

from longcarry.model.layer import MLP


def use_fp8(model: nn.Module, device: torch.device) -> None:
    """Replace the linear layers of every MLP in the model.

    In the forward pass each token has its own scale, or other tokens would change its logits. In the backward pass
    each tensor has one scale, since scales by row and by column would cost more time than fp8 saves. All scales are
    powers of two, which round alike however the tokens are grouped into micro-batches.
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
    mlps = [module for module in model.modules() if isinstance(module, MLP)]
    for mlp in mlps:
        convert_to_float8_training(mlp, config=settings)


def fp8_fault(device: torch.device) -> str | None:
    """The reason why fp8 cannot be used on this device, or None if it can."""
    if find_spec("torchao") is None:
        return "it needs torchao: pip install torchao"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        return f"an {torch.cuda.get_device_name(device)} has no fp8 arithmetic"
    return None
