"""The tokens, memory, network traffic and disk space that a run will take, worked out from its config."""

import math
from collections.abc import Mapping, Sequence

from longcarry.configs.schema import Config
from longcarry.data.loader.layout import Layout, layout_of
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.repeats import repeats, tokens_by_lane
from longcarry.launch.activations import activations
from longcarry.launch.engine.settings import deepspeed_config, sums_locally
from longcarry.launch.optim.optimizer import takes_muon
from longcarry.launch.runtime.precision import DTYPES
from longcarry.model.state import State
from longcarry.model.weights import parameters_by_part

type Shapes = Mapping[str, Sequence[int]]


def summary(config: Config, layout: Layout, ranks: int, device: str, mixture: Mixture) -> str:
    """The lines that `train` and `check` print about the model, the layout and the data."""
    data = config.data
    train = config.train
    counts = parameters_by_part(config.model)
    tokens = data.tokens_through(train.steps)
    taken = tokens_by_lane(mixture, data.lanes, tokens // data.lanes).sum(1)
    repeated = repeats(mixture, data.lanes, config.seed, tokens // data.lanes)
    sources = ""
    for (name, corpus, _), its_tokens, its_repeats in zip(mixture.parts, taken, repeated, strict=True):
        sources += (
            f"\n  {name}: {its_tokens / tokens:.0%} of them, {its_tokens / corpus.tokens:.3g} epochs of "
            f"{corpus.tokens:,} tokens, so {its_repeats:.0%} are repeats"
        )
    return (
        f"parameters: {', '.join(f'{part} {count:,}' for part, count in counts.items())}; {counts.total():,} in all\n"
        f"ranks: {ranks} on {device}, ZeRO-{train.zero_stage}, {train.precision}; "
        f"each runs {len(layout.groups) * data.chunks_per_step} passes of [{layout.rows}, {data.chunk}] tokens a step\n"
        f"data: {data.tokens_per_step:,} tokens a step in {data.lanes} lanes; {train.steps:,} steps are "
        f"{tokens:,} tokens{sources}"
    )


def memory(config: Config, shapes: Shapes, ranks: int) -> dict[str, float]:
    """Bytes on a rank's device that outlast a pass. The factors are measured on DeepSpeed."""
    train = config.train
    count = _count(shapes)
    width = DTYPES[train.precision].itemsize
    layout = _layout(config, ranks)
    in_host_memory = train.offload_optimizer
    bucket = 4 * deepspeed_config(config, layout.rows)["zero_optimization"]["reduce_bucket_size"]
    # Two moments and an fp32 master weight, but ZeRO-3 in fp32 needs no master copy.
    optimizer_width = 8 if train.precision == "fp32" and train.zero_stage == 3 else 12
    optimizer = count * optimizer_width - 4 * _under_muon(config, shapes)  # Muon has one moment
    gradients = {
        1: 4 * count if sums_locally(config) else 4 * count + bucket,
        2: 0 if in_host_memory else 4 * count / ranks,
        3: 4 * count / ranks + bucket,
    }
    return {
        "parameters": count * width / (ranks if train.zero_stage == 3 else 1),
        "gradients": gradients[train.zero_stage],
        "optimizer": 0 if in_host_memory else optimizer / ranks,
        "carried state": carried_state(config, layout),
    }


def carried_state(config: Config, layout: Layout) -> int:
    """Bytes: every lane's state, and what `exact` keeps at the cuts."""
    copies = len(layout.groups) + (config.data.chunks_per_step if config.train.carry == "exact" else 0)
    return copies * layout.rows * _lane_size(config)


def working_memory(config: Config, shapes: Shapes, ranks: int) -> float:
    """Bytes that a step takes beyond `memory`: in a pass, or while ZeRO-1 sums the gradients, whichever is more."""
    rows = _layout(config, ranks).rows
    in_a_pass = activations(config, rows) + rows * _lane_size(config)  # with the state that it leaves
    sums_a_copy = config.train.zero_stage == 1 and not config.train.offload_optimizer and not sums_locally(config)
    return max(in_a_pass, 4 * _count(shapes) if sums_a_copy else 0)


def traffic(config: Config, shapes: Shapes, ranks: int) -> float:
    """Bytes that a rank sends in a step, with ring collectives. Gradients travel in fp32."""
    train = config.train
    width = DTYPES[train.precision].itemsize
    groups = len(_layout(config, ranks).groups)
    passes = groups * config.data.chunks_per_step
    gathers = 2 * passes  # ZeRO-3 gathers the weights for forward, and again for backward
    if train.carry == "exact":
        gathers += passes - groups  # it first runs forward over all chunks but a group's last
    reduction = 4 if sums_locally(config) else 8  # a reduce-scatter sends half as much as an all-reduce
    by_stage = {1: reduction + width, 2: 8 * passes + width, 3: 4 * passes + width * gathers}
    # A rank's share of Muon's matrices goes to their owners and back. Under ZeRO 1 and 2, most of it stays where it is.
    for_muon = _under_muon(config, shapes) * 2 * width / ranks
    return (_count(shapes) * by_stage[train.zero_stage] + for_muon) * (ranks - 1) / ranks


def checkpoint_size(config: Config, shapes: Shapes) -> float:
    """The bytes of a checkpoint in which every lane's attention window is full."""
    return 12 * _count(shapes) - 4 * _under_muon(config, shapes) + config.data.lanes * _lane_size(config)


def _layout(config: Config, ranks: int) -> Layout:
    return layout_of(config, 0, ranks)


def _lane_size(config: Config) -> int:
    """The bytes of one lane's carried state."""
    state = State.zeros(config.model, 1, DTYPES[config.train.precision], "meta")
    return sum(tensor.nbytes for tensor in state.tensors().values())


def _under_muon(config: Config, shapes: Shapes) -> int:
    return _count({name: shape for name, shape in shapes.items() if takes_muon(config, name, shape)})


def _count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))
