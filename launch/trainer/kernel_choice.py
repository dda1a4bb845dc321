"""Decide how the model runs on this device."""

import os

import torch

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config, ModelConfig
from longcarry.kernels.backends import PORTABLE, Kernels, numba_kernels, triton_kernels
from longcarry.kernels.checks import faults
from longcarry.launch.trainer.fp8 import fp8_fault
from longcarry.launch.trainer.ranks import Ranks
from longcarry.launch.trainer.settings import DTYPES
from longcarry.model.block import Execution


def choose_execution(config: Config, ranks: Ranks) -> Execution:
    train, on_gpu = config.train, ranks.device.type == "cuda"
    name = train.kernels or fastest(config.model, ranks.device)
    if name == "triton" and not on_gpu and (os.environ.get("TRITON_INTERPRET") != "1" or train.precision != "fp32"):
        raise UserError(
            "train.kernels=triton needs a GPU, or TRITON_INTERPRET=1 and train.precision=fp32; "
            "train.kernels=portable runs anywhere"
        )
    if name == "numba" and on_gpu:
        raise UserError("train.kernels=numba is for a CPU; train.kernels=portable runs anywhere")
    if name == "portable":
        ranks.say("kernels: portable")
    kernels = checked_kernels(name, config.model, DTYPES[train.precision], ranks)
    compiled = on_gpu if train.compile is None else train.compile
    if train.fp8:
        for rank, fault in enumerate(ranks.gather(fp8_fault(config.model, ranks.device, compiled))):
            if fault:
                raise UserError(f"train.fp8 cannot run on rank {rank}: {fault}")
    return Execution(kernels, compiled, train.activation_checkpointing)


def fastest(model: ModelConfig, device: torch.device) -> str:
    """Numba gains nothing on a short window, or on heads so wide that library products run at their full rate."""
    if device.type == "cuda":
        return "triton"
    return "numba" if model.window >= 256 and model.head_dim <= 64 else "portable"


def checked_kernels(name: str, model: ModelConfig, dtype: torch.dtype, ranks: Ranks) -> Kernels:
    if name == "portable":
        return PORTABLE
    kernels = numba_kernels() if name == "numba" else triton_kernels(ranks.device.type)
    return verified(kernels, name.capitalize(), model, dtype, ranks)


def verified(kernels: Kernels, maker: str, model: ModelConfig, dtype: torch.dtype, ranks: Ranks) -> Kernels:
    """Every rank checks its own device. A kernel that is wrong on any of them is used on none."""
    mine = faults(kernels, model, dtype, ranks.device)
    found = {one: f"on rank {rank} it {why}" for rank, its in enumerate(ranks.gather(mine)) for one, why in its.items()}
    for one, why in found.items():
        ranks.say(f"kernels: NOT using the {maker} {one}: {why}. The portable one runs instead, more slowly")
    ranks.say(f"kernels: {maker}{', otherwise' if found else ''}, checked against the portable back end")
    return kernels._replace(**{one: getattr(PORTABLE, one) for one in found})
