"""AdamW, with Muon for the hidden matrices as an option, on the flat partitions that ZeRO hands an optimizer."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from longcarry.configs.schema import Config
from longcarry.launch.optim.muon import iteration_dtype, orthogonalised
from longcarry.launch.optim.stack import Stack
from longcarry.launch.runtime.precision import DTYPES
from longcarry.launch.runtime.ranks import Ranks
from longcarry.model.claims import claims_of

GROUPS = ("backbone", "memory")  # each has a learning rate, a warm-up and a count of updates of its own
MOMENTS = ("exp_avg", "exp_avg_sq")
MOMENTUM = MOMENTS[0]  # Muon's only slot
# The most values that a rank orthogonalises at once, unless one matrix has more. It bounds Muon's scratch memory.
STACK_VALUES = 2**27


def takes_muon(config: Config, name: str, shape: Sequence[int]) -> bool:
    return config.optimizer.name == "muon" and claims_of(config.model)[name].suits_muon(shape)


class Treatment(NamedTuple):
    """Parameters that are treated alike share flat buffers."""

    muon_shape: tuple[int, ...]  # empty under AdamW
    decays: bool
    group: str


def _treatment(config: Config, name: str, shape: Sequence[int]) -> Treatment:
    claim = claims_of(config.model)[name]
    group = "backbone" if claim.memory is None else "memory"
    muon_shape = tuple(shape) if takes_muon(config, name, shape) else ()
    return Treatment(muon_shape, claim.decays(shape), group)


def _buffers(members: Mapping[Treatment, list[str]], ranks: int) -> Iterator[tuple[Treatment, Sequence[str]]]:
    """The names in each flat buffer. One of Muon's holds a stack of matrices that is orthogonalised in one go."""
    for treatment, names in sorted(members.items()):
        most = len(names)
        if treatment.muon_shape:
            most = ranks * max(1, STACK_VALUES // math.prod(treatment.muon_shape))
        for batch in batched(names, most):
            yield treatment, batch


class Optimizer(torch.optim.Optimizer):
    """DeepSpeed's own Muon clips and reports the norm of the update, not of the gradient, so it is not used."""

    def __init__(
        self,
        config: Config,
        parameters: Mapping[str, Tensor],
        shapes: Mapping[str, Sequence[int]],
        spacers: Mapping[str, Tensor],
        ranks: Ranks,
    ) -> None:
        """Each of `spacers` is laid behind the parameter that it is named for."""
        self.config = config.optimizer
        self._zero = config.train.zero_stage
        self._precision = DTYPES[config.train.precision]
        self._ranks = ranks
        members = defaultdict(list)
        for name, shape in shapes.items():
            if parameters[name].requires_grad:
                members[_treatment(config, name, shape)].append(name)

        groups = []
        for treatment, names in _buffers(members, ranks.size):
            tensors = []
            for name in names:
                tensors.append(parameters[name])
                if name in spacers:
                    tensors.append(spacers[name])
            spacer = spacers.get(names[0], torch.empty(0))
            group = {
                "params": tensors,
                "names": names,
                "group": treatment.group,
                "muon_shape": treatment.muon_shape,
                "gap": getattr(spacer, "ds_numel", spacer.numel()),
                "weight_decay": self.config.weight_decay if treatment.decays else 0.0,
            }
            groups.append(group)
        super().__init__(groups, {"lr": 0.0})

    def allocate(self) -> None:
        """Make all moments now. ZeRO 1 and 2 link their accessors to them only once, after the first group's step."""
        for group in self.param_groups:
            for flat in group["params"]:
                self._moments(group, flat)

    def _moments(self, group: dict[str, Any], flat: Tensor) -> list[Tensor]:
        slots = (MOMENTUM,) if group["muon_shape"] else MOMENTS
        if not self.state[flat]:
            self.state[flat] = {slot: torch.zeros_like(flat) for slot in slots}
        return [self.state[flat][slot] for slot in slots]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            update = self._muon if group["muon_shape"] else self._adamw
            for flat in group["params"]:
                update(group, flat)

    def _adamw(self, group: dict[str, Any], flat: Any) -> None:
        exp_avg, exp_avg_sq = self._moments(group, flat)
        beta1, beta2 = self.config.betas
        adamw(
            params=[flat],
            grads=[flat.grad],
            exp_avgs=[exp_avg],
            exp_avg_sqs=[exp_avg_sq],
            max_exp_avg_sqs=[],
            state_steps=[flat.new_full((), group["updates"])],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=self.config.eps,
        )

    def _muon(self, group: dict[str, Any], flat: Any) -> None:
        (momentum,) = self._moments(group, flat)
        momentum.lerp_(flat.grad, 1 - self.config.momentum)
        direction = torch.empty_like(flat, dtype=self._precision)
        torch.lerp(flat.grad, momentum, self.config.momentum, out=direction)  # Nesterov's momentum

        shape = group["muon_shape"]
        stack = Stack(len(group["names"]), shape, group["gap"], len(flat), self._zero, self._ranks)
        matrices = orthogonalised(stack.gather(direction), iteration_dtype(self._precision, self._ranks.device))
        update = stack.scatter(matrices).to(flat.device)

        like_adamw = 0.2 * max(shape) ** 0.5  # gives the size of an AdamW update, so that one rate serves both
        if group["weight_decay"]:
            flat.mul_(1 - group["lr"] * group["weight_decay"])
        flat[: len(update)].sub_(update, alpha=group["lr"] * like_adamw)
