"""Try one injector of each user's memory on a few tokens, to find mistakes that training would not show."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.configs.schema import ModelConfig
from longcarry.model.block import Execution
from longcarry.model.memories import injected_memories_of
from longcarry.model.memory import InjectedMemory, Injector

TOKENS = 8


@torch.no_grad()
def require_no_randomness(model: ModelConfig, device: torch.device) -> None:
    """`exact` and activation checkpointing run a block twice, so dropout would give them a wrong gradient."""
    for memory in _named(model, model.memories):
        injector = memory.build(Execution()).to(device)
        before = _random_state(device)
        _read_out(memory, injector, device)
        if not torch.equal(before, _random_state(device)):
            raise UserError(
                f"the memory {memory.name} draws random numbers, as dropout does. Its gradient would then be wrong "
                "wherever a pass is recomputed, and a resumed run would differ; take that out of its mix()"
            )


@torch.no_grad()
def require_no_read_out(
    model: ModelConfig, added: Collection[str], weight_of: Callable[[str, Sequence[int]], Tensor]
) -> None:
    """A memory that is added to a trained model must at first add nothing to its residual stream."""
    for memory in _named(model, added):
        injector = memory.build(Execution())
        module_name = memory.module_name(memory.layers()[0])
        for name, weight in injector.named_parameters():
            weight.copy_(weight_of(f"{module_name}.{name}", weight.shape))
        if _read_out(memory, injector, torch.device("cpu")).any():
            raise UserError(
                f"the memory {memory.name} would change the logits of {model.init_from} before it has learned "
                "anything; let the weight that writes its output begin at zero, through `initial` or `on_trained`"
            )


def require_splittable(model: ModelConfig) -> None:
    for memory in injected_memories_of(model):
        if not memory.can_be_split():
            raise UserError(
                f"the memory {memory.name} cannot be split for context parallelism, as its mix() takes no `ring`. "
                "Add that, as docs/own-memory.md shows, or use no more ranks than data.lanes and leave "
                "train.context_parallel unset"
            )


def _named(model: ModelConfig, names: Collection[str]) -> list[InjectedMemory[Any]]:
    return [memory for memory in injected_memories_of(model) if memory.name in names]


def _read_out(memory: InjectedMemory[Any], injector: Injector, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, TOKENS, memory.model.hidden_size, generator=generator).to(device)
    starts = torch.arange(TOKENS, device=device)[None] == 0
    state = {name: torch.zeros(1, *shape, device=device) for name, shape in memory.state_shapes().items()}
    output, _, _ = injector(x, starts, state)
    return output - x


def _random_state(device: torch.device) -> Tensor:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return torch.cat(states)
