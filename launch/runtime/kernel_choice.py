"""Decide how the model runs on this device."""

import os

import torch

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config, ModelConfig
from longcarry.kernels.backends import PORTABLE, Kernels, numba_fault, numba_kernels, triton_kernels
from longcarry.kernels.checks import verdicts
from longcarry.launch.runtime.fp8 import fp8_fault
from longcarry.launch.runtime.precision import DTYPES
from longcarry.launch.runtime.ranks import Ranks
from longcarry.model.block import Execution


def choose_execution(config: Config, ranks: Ranks) -> Execution:
    train = config.train
    name = back_end_of(config, ranks.device)
    if name == "portable":
        ranks.say("kernels: portable")
    if train.fp8:
        for rank, fault in enumerate(ranks.gather(fp8_fault(ranks.device))):
            if fault:
                raise UserError(f"train.fp8 cannot run on rank {rank}: {fault}")
    dtype = DTYPES[train.precision]
    kernels = checked_kernels(name, config.model, dtype, config.data.chunk, ranks, required=train.kernels is not None)
    compiled = ranks.device.type == "cuda" if train.compile is None else train.compile
    return Execution(kernels, compiled, train.activation_checkpointing)


def back_end_of(config: Config, device: torch.device) -> str:
    """The name of the kernels that the config asks for, or else of the fastest ones."""
    train = config.train
    on_gpu = device.type == "cuda"
    name = train.kernels or fastest(config.model, device)
    can_interpret = os.environ.get("TRITON_INTERPRET") == "1" and train.precision == "fp32"
    if name == "triton" and not (on_gpu or can_interpret):
        raise UserError(
            "train.kernels=triton needs a GPU, or TRITON_INTERPRET=1 and train.precision=fp32; "
            "train.kernels=portable runs anywhere"
        )
    if name == "numba" and on_gpu:
        raise UserError("train.kernels=numba is for a CPU; train.kernels=portable runs anywhere")
    return name


def fastest(model: ModelConfig, device: torch.device) -> str:
    """Numba gains nothing on a short window, or on heads so wide that library products run at their full rate."""
    if device.type == "cuda":
        return "triton"
    return "numba" if model.window >= 256 and model.head_dim <= 64 else "portable"


def installed_back_end(name: str, ranks: Ranks, required: bool) -> str:
    """`name`, or "portable" if it is "numba" and some rank cannot import Numba. All ranks must call it together."""
    if name != "numba":
        return name
    for place, fault in ranks.by_place(numba_fault()).items():
        if fault is None:
            continue
        reason = f"Numba cannot be imported on {place}: {fault}"
        remedy = "the extra `cpu`: pip install '.[cpu]' in longcarry's checkout"
        if required:
            raise UserError(f"train.kernels=numba, but {reason}. Set train.kernels=portable, or install {remedy}")
        ranks.say(f"kernels: portable, because {reason}. For the faster Numba kernels, install {remedy}")
        return "portable"
    return name


def kernels_named(name: str, device: torch.device) -> Kernels:
    if name == "portable":
        return PORTABLE
    return numba_kernels() if name == "numba" else triton_kernels(device.type)


def checked_kernels(
    name: str, model: ModelConfig, dtype: torch.dtype, chunk: int, ranks: Ranks, required: bool = False
) -> Kernels:
    """The named kernels, after every rank has checked them on its own device.

    If a kernel is wrong on any rank, all ranks use the portable one in its place. With `required`, that is an error.
    """
    name = installed_back_end(name, ranks, required)
    if name == "portable":
        return PORTABLE
    kernels = kernels_named(name, ranks.device)
    maker = name.capitalize()
    mine = verdicts(kernels, model, dtype, ranks.device, chunk)
    faults = {}
    for place, theirs in ranks.by_place(mine).items():
        for operation, why in theirs.items():
            if why:
                faults[operation] = f"on {place} it {why}"
    if faults and required:
        reasons = "".join(f"\n  {operation}: {why}" for operation, why in faults.items())
        raise UserError(
            f"train.kernels={name}, but not all of those kernels work here:{reasons}\n"
            "With train.kernels=null, the portable ones take their place, more slowly"
        )
    for operation, why in faults.items():
        ranks.say(f"kernels: NOT using the {maker} {operation}: {why}. The portable one runs instead, more slowly")
    ranks.say(f"kernels: {maker}{', otherwise' if faults else ''}, checked against the portable back end")
    return kernels._replace(**{operation: getattr(PORTABLE, operation) for operation in faults})
