"""AdamW, with Muon for the hidden matrices as an option, on the flat partitions that ZeRO hands an optimizer."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw

from longcarry.configs.schema import Config
from longcarry.launch.optim.dealing import Dealing
from longcarry.launch.optim.muon import iteration_dtype
from longcarry.launch.optim.partition import Place, places
from longcarry.launch.runtime.precision import DTYPES
from longcarry.launch.runtime.ranks import Ranks
from longcarry.model.claims import claims_of
from longcarry.model.memory import Shapes

GROUPS = ("backbone", "memory")  # each has a learning rate, a warm-up and a count of updates of its own
MOMENTS = ("exp_avg", "exp_avg_sq")
MOMENTUM = MOMENTS[0]  # Muon's only slot
BUCKETS = 8  # into which the backbone is cut by depth, where its gradients can travel during the backward pass


def takes_muon(config: Config, name: str, shape: Sequence[int]) -> bool:
    return config.optimizer.name == "muon" and claims_of(config.model)[name].suits_muon(shape)


class Treatment(NamedTuple):
    """Parameters that are treated alike share a flat buffer."""

    bucket: int
    muon: bool
    decays: bool
    group: str


def buffers_of(config: Config, shapes: Shapes, buckets: int) -> dict[Treatment, list[str]]:
    """The names in each flat buffer, in the order in which a backward pass completes their gradients.

    The backbone's matrices are cut into `buckets` by depth. All else is small, and goes with the first layers.
    """
    claims = claims_of(config.model)
    matrices = [name for name, shape in shapes.items() if claims[name].memory is None and len(shape) == 2]
    begins = [0, *accumulate(math.prod(shapes[name]) for name in matrices)]
    bucket_of = {name: buckets * begins[index] // begins[-1] for index, name in enumerate(matrices)}
    members = defaultdict(list)
    for name, shape in shapes.items():
        claim = claims[name]
        group = "backbone" if claim.memory is None else "memory"
        treatment = Treatment(bucket_of.get(name, 0), takes_muon(config, name, shape), claim.decays(shape), group)
        members[treatment].append(name)
    return dict(sorted(members.items(), reverse=True))


class Optimizer(torch.optim.Optimizer):
    """DeepSpeed's own Muon clips and reports the norm of the update, not of the gradient, so it is not used."""

    def __init__(
        self,
        config: Config,
        parameters: Mapping[str, Tensor],
        shapes: Shapes,
        spacers: Mapping[str, Tensor],
        ranks: Ranks,
        buckets: int = 1,
    ) -> None:
        """Each of `spacers` is laid behind the parameter that it is named for."""
        self.config = config.optimizer
        self._zero = config.train.zero_stage
        self._precision = DTYPES[config.train.precision]
        self._ranks = ranks
        self._shapes = shapes
        self._gaps = {name: getattr(spacer, "ds_numel", spacer.numel()) for name, spacer in spacers.items()}
        self._places: dict[str, Place] = {}
        self._dealings: dict[tuple[str, ...], Dealing] = {}

        groups = []
        learning = {name: shape for name, shape in shapes.items() if parameters[name].requires_grad}
        for treatment, names in buffers_of(config, learning, buckets).items():
            tensors = []
            for name in names:
                tensors.append(parameters[name])
                if name in spacers:
                    tensors.append(spacers[name])
            group = {
                "params": tensors,
                "names": names,
                "group": treatment.group,
                "muon": treatment.muon,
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
        slots = (MOMENTUM,) if group["muon"] else MOMENTS
        if not self.state[flat]:
            self.state[flat] = {slot: torch.zeros_like(flat) for slot in slots}
        return [self.state[flat][slot] for slot in slots]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Except under ZeRO-1 in bf16, DeepSpeed calls this once for each buffer, and hides the others."""
        for group in self.param_groups:
            if not group["muon"]:
                for flat in group["params"]:
                    self._adamw(group, flat)
        if under_muon := [group for group in self.param_groups if group["muon"] and group["params"]]:
            self._muon(under_muon)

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

    def _muon(self, groups: list[dict[str, Any]]) -> None:
        """The matrices of all these groups travel together, in one all-to-all each way."""
        directions = {}
        targets = {}
        for group in groups:
            (flat,) = group["params"]
            direction = self._direction(group, flat)
            if group["weight_decay"]:
                flat.mul_(1 - group["lr"] * group["weight_decay"])
            for name in group["names"]:
                own = self._place(group, name).own
                directions[name] = direction[own]
                targets[name] = (flat[own], group["lr"])

        names = tuple(directions)
        if names not in self._dealings:
            held = {name: self._places[name].held for name in names}
            self._dealings[names] = Dealing(self._shapes, held, self._ranks)
        dtype = iteration_dtype(self._precision, self._ranks.device)
        for name, update in self._dealings[names].updates(directions, dtype).items():
            weights, lr = targets[name]
            like_adamw = 0.2 * max(self._shapes[name]) ** 0.5  # the size of an AdamW update, so one rate serves both
            weights.sub_(update, alpha=lr * like_adamw)

    def _direction(self, group: dict[str, Any], flat: Any) -> Tensor:
        (momentum,) = self._moments(group, flat)
        momentum.lerp_(flat.grad, 1 - self.config.momentum)
        direction = torch.empty_like(flat, dtype=self._precision)
        return torch.lerp(flat.grad, momentum, self.config.momentum, out=direction)  # Nesterov's momentum

    def part_of(self, name: str, slot: str) -> tuple[Tensor, np.ndarray]:
        """Under ZeRO 1 and 2: this rank's values of a "weight" or a moment, and how many each rank holds."""
        group = next(group for group in self.param_groups if name in group["names"])
        (flat,) = group["params"]
        place = self._place(group, name)
        values = flat.detach() if slot == "weight" else self.state[flat][slot]
        return values[place.own], place.held

    def _place(self, group: dict[str, Any], name: str) -> Place:
        if name not in self._places:
            names = group["names"]
            (flat,) = group["params"]
            sizes = [math.prod(self._shapes[name]) for name in names]
            gaps = [self._gaps.get(name, 0) for name in names]
            found = places(sizes, gaps, flat, self._zero, self._ranks.rank, self._ranks.size)
            self._places.update(zip(names, found, strict=True))
        return self._places[name]
