"""Decide how the model runs on this device."""

import os

import torch

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config, ModelConfig
from longcarry.kernels.backends import PORTABLE, Kernels, triton_kernels
from longcarry.kernels.checks import faults
from longcarry.launch.trainer.fp8 import check_fp8
from longcarry.launch.trainer.ranks import Ranks
from longcarry.launch.trainer.settings import DTYPES
from longcarry.model.block import Execution


def choose_execution(config: Config, ranks: Ranks) -> Execution:
    train, on_gpu = config.train, ranks.device.type == "cuda"
    kernels = PORTABLE
    if train.kernels == "triton" or (train.kernels is None and on_gpu):
        if not on_gpu and (os.environ.get("TRITON_INTERPRET") != "1" or train.precision != "fp32"):
            raise UserError(
                "train.kernels=triton needs a GPU, or TRITON_INTERPRET=1 and train.precision=fp32; "
                "train.kernels=portable runs anywhere"
            )
        kernels = verified(triton_kernels(ranks.device.type), config.model, DTYPES[train.precision], ranks)
    else:
        ranks.say("kernels: portable")
    compiled = on_gpu if train.compile is None else train.compile
    if train.fp8:
        check_fp8(config.model, ranks.device, compiled)
    return Execution(kernels, compiled, train.activation_checkpointing)


def verified(kernels: Kernels, model: ModelConfig, dtype: torch.dtype, ranks: Ranks) -> Kernels:
    """Every rank checks its own device. A kernel that is wrong on any of them is used on none."""
    mine = faults(kernels, model, dtype, ranks.device)
    found = {
        name: f"on rank {rank} it {why}" for rank, its in enumerate(ranks.gather(mine)) for name, why in its.items()
    }
    for name, why in found.items():
        ranks.say(f"kernels: NOT using the Triton {name}: {why}. The portable one runs instead, more slowly")
    ranks.say(f"kernels: Triton{', otherwise' if found else ''}, checked against the portable back end")
    return kernels._replace(**{name: getattr(PORTABLE, name) for name in found})
