"""Decide how the model runs on this device."""

import os

import torch

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config, ModelConfig
from longcarry.data.loader.split import pass_length
from longcarry.kernels.backends import PORTABLE, Kernels, numba_fault, numba_kernels, triton_kernels
from longcarry.kernels.candidates import candidates
from longcarry.kernels.checks import verdicts
from longcarry.launch.runtime.device_choice import Choices
from longcarry.launch.runtime.precision import DTYPES
from longcarry.launch.runtime.ranks import Ranks
from longcarry.model.block import Execution


def is_compiled(config: Config, device: torch.device) -> bool:
    return device.type == "cuda" if config.train.compile is None else config.train.compile


def choose_execution(config: Config, ranks: Ranks, choices: Choices | None = None) -> Execution:
    """`choices` are those that the GPU has made among the Triton back end's rivals."""
    train = config.train
    name = back_end_of(config, ranks.device)
    if name == "portable":
        ranks.say("kernels: portable")
    dtype = DTYPES[train.precision]
    required = train.kernels is not None
    length = pass_length(config, ranks.size)
    kernels = checked_kernels(name, config.model, dtype, length, ranks, required, train.fp8, choices)
    if train.fp8:
        kernels = kernels.in_fp8()
    return Execution(kernels, is_compiled(config, ranks.device), train.activation_checkpointing)


def require_fp8(ranks: Ranks) -> None:
    """All ranks must call it together. A CPU emulates fp8."""
    lacks_it = ranks.device.type == "cuda" and torch.cuda.get_device_capability(ranks.device) < (8, 9)
    for rank, gpu in enumerate(ranks.gather(torch.cuda.get_device_name(ranks.device) if lacks_it else None)):
        if gpu:
            raise UserError(f"train.fp8 cannot run on rank {rank}: an {gpu} has no fp8 arithmetic")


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


def kernels_named(name: str) -> Kernels:
    if name == "portable":
        return PORTABLE
    return numba_kernels() if name == "numba" else triton_kernels()


def checked_kernels(
    name: str,
    model: ModelConfig,
    dtype: torch.dtype,
    chunk: int,
    ranks: Ranks,
    required: bool = False,
    fp8: bool = False,
    choices: Choices | None = None,
) -> Kernels:
    """The named kernels, after every rank has checked them on its own device.

    If a kernel is wrong on any rank, all ranks use the portable one in its place. With `required`, that is an error.
    """
    name = installed_back_end(name, ranks, required)
    if name == "portable":
        return PORTABLE
    chosen = {operation: candidates(operation)[choice] for operation, choice in (choices or {}).items()}
    kernels = kernels_named(name)._replace(**chosen)
    maker = name.capitalize()
    mine = verdicts(kernels, model, dtype, ranks.device, chunk, fp8)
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
