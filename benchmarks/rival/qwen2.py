"""Our settings, as transformers and torch take them."""

import torch
from torch import nn
from transformers import Qwen2Config

from longcarry.configs.schema import ModelConfig, OptimizerConfig


def qwen2_config(model: ModelConfig) -> Qwen2Config:
    shape = model.model_dump(
        exclude={"init_from", "window", "sinks", "dsrn", "moda", "memories", "attention_bias", "rope_theta"}
    )
    return Qwen2Config(
        **shape, rope_parameters={"rope_type": "default", "rope_theta": model.rope_theta}, use_cache=False
    )


def adamw(model: nn.Module, config: OptimizerConfig, lr: float) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr, config.betas, config.eps, config.weight_decay, fused=True)
