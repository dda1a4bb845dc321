"""The GPU memory that a rank takes."""

from longcarry.configs.schema import Config
from longcarry.data.loader.layout import Layout
from longcarry.launch.engine.settings import deepspeed_config, sums_locally
from longcarry.launch.plan.activations import activations
from longcarry.launch.plan.work import Work
from longcarry.launch.runtime.precision import DTYPES
from longcarry.model.state import State

USABLE = 0.85  # the share of a rank's memory for a step; the rest is for fragmentation, evaluation and checkpoints
GROUPS_ON_THE_DEVICE = 2  # under `train.offload_state`


def peak_memory(work: Work) -> dict[str, float]:
    """Bytes, by part."""
    return lasting_memory(work) | {"activations": _working_memory(work)}


def room_for_a_step(config: Config, gpu_memory: float) -> float:
    """The bytes that `peak_memory` may come to."""
    gib = config.train.memory_gib
    return USABLE * (min(gpu_memory, gib * 2**30) if gib else gpu_memory)


def lasting_memory(work: Work) -> dict[str, float]:
    """Bytes on a rank's device that outlast a pass. The factors are measured on DeepSpeed."""
    config = work.config
    train = config.train
    count = work.values
    in_host_memory = train.offload_optimizer
    bucket = 4 * bucket_values(work)
    # Two moments and an fp32 master weight, but ZeRO-3 in fp32 needs no master copy.
    optimizer_width = 8 if train.precision == "fp32" and train.zero_stage == 3 else 12
    optimizer = count * optimizer_width - 4 * work.muon_values  # Muon has one moment
    gradients = {
        1: 4 * count if sums_locally(config) else 4 * count + bucket,
        2: 0 if in_host_memory else 4 * count / work.ranks,
        3: 4 * count / work.ranks,
    }
    return {
        "parameters": count * work.width * _copies_of_the_weights(work),
        "gradients": gradients[train.zero_stage],
        "optimizer": 0 if in_host_memory else optimizer / work.ranks,
        "carried state": carried_state(config, work.layout),
    }


def bucket_values(work: Work) -> int:
    """How many gradients DeepSpeed reduces at once."""
    return deepspeed_config(work.config, work.layout.rows)["zero_optimization"]["reduce_bucket_size"]


def carried_state(config: Config, layout: Layout) -> int:
    """Bytes on the device: the lanes' state, and what `exact` keeps at the cuts."""
    copies = len(layout.groups)
    if config.train.offload_state:
        copies = min(copies, GROUPS_ON_THE_DEVICE)
    if config.train.carry == "exact":
        copies += layout.split.rounds(config.data.chunks_per_step)
    return copies * layout.rows * lane_size(config)


def lane_size(config: Config) -> int:
    """The bytes of one lane's carried state."""
    state = State.zeros(config.model, 1, DTYPES[config.train.precision], "meta")
    return sum(tensor.nbytes for tensor in state.tensors().values())


def _copies_of_the_weights(work: Work) -> float:
    if work.config.train.zero_stage < 3:
        return 1
    sharers = work.ranks_per_copy
    return 1 / work.ranks + (1 / sharers if sharers else 0)


def _working_memory(work: Work) -> float:
    """Bytes beyond `lasting_memory`: in a pass, or while ZeRO-1 sums the gradients, whichever is more."""
    config = work.config
    in_a_pass = activations(work) + work.layout.rows * lane_size(config)  # with the state that it leaves
    if config.train.zero_stage == 3:
        in_a_pass += 4 * bucket_values(work)  # the gradients under way
    sums_a_copy = config.train.zero_stage == 1 and not config.train.offload_optimizer and not sums_locally(config)
    return max(in_a_pass, 4 * work.values if sums_a_copy else 0)
