"""AdamW, with Muon for the hidden matrices as an option, on the flat partitions that ZeRO hands an optimizer."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from longcarry.configs.schema import Config
from longcarry.model.claims import claims_of

GROUPS = ("backbone", "memory")  # each has a learning rate, a warm-up and a count of updates of its own
MOMENTS = ("exp_avg", "exp_avg_sq")
# Muon keeps its momentum in the first of those slots, and uses the second as scratch for its update direction.
MOMENTUM, DIRECTION = MOMENTS
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def takes_muon(config: Config, name: str, shape: Sequence[int]) -> bool:
    return config.optimizer.name == "muon" and claims_of(config.model)[name].suits_muon(shape)


def orthogonalised(matrix: Tensor) -> Tensor:
    """With singular values near 1, then scaled to the size of an AdamW update, so that one rate serves both.

    torch's own iteration is always in bf16, which would make an fp32 run depend on its layout.
    """
    a, b, c = NEWTON_SCHULZ
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.addmm(x, polynomial, x, beta=a)
    if is_tall:
        x = x.T
    return x * (0.2 * max(matrix.shape) ** 0.5)


class Treatment(NamedTuple):
    """Parameters that are treated alike share one flat buffer."""

    muon: bool
    decays: bool
    group: str


def _treatment(config: Config, name: str, shape: Sequence[int]) -> Treatment:
    claim = claims_of(config.model)[name]
    group = "backbone" if claim.memory is None else "memory"
    return Treatment(takes_muon(config, name, shape), claim.decays(shape), group)


class Optimizer(torch.optim.Optimizer):
    """DeepSpeed's own Muon clips and reports the norm of the update, not of the gradient, so it is not used."""

    def __init__(
        self,
        config: Config,
        parameters: Mapping[str, Tensor],
        shapes: Mapping[str, Sequence[int]],
        spacers: Mapping[str, Tensor],
        orthogonalise: Callable[[list[str]], None],
    ) -> None:
        """Each of `spacers` is laid behind the parameter that it is named for.

        `orthogonalise` replaces the DIRECTION of the named matrices, whose parts lie on many ranks.
        """
        self.config = config.optimizer
        self._orthogonalise = orthogonalise
        members = defaultdict(list)
        for name, shape in shapes.items():
            if parameters[name].requires_grad:
                members[_treatment(config, name, shape)].append(name)

        groups = []
        for treatment, names in sorted(members.items()):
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
                self._moments(flat)

    def _moments(self, flat: Tensor) -> list[Tensor]:
        if not self.state[flat]:
            self.state[flat] = {slot: torch.zeros_like(flat) for slot in MOMENTS}
        return [self.state[flat][slot] for slot in MOMENTS]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            update = self._muon if group["muon"] else self._adamw
            for flat in group["params"]:
                update(group, flat)

    def _adamw(self, group: dict[str, Any], flat: Any) -> None:
        exp_avg, exp_avg_sq = self._moments(flat)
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
        momentum, direction = self._moments(flat)
        momentum.lerp_(flat.grad, 1 - self.config.momentum)
        if not group["lr"]:  # as in an engine's first step, before which ZeRO's accessors do not work
            return
        torch.lerp(flat.grad, momentum, self.config.momentum, out=direction)  # Nesterov's momentum
        self._orthogonalise(group["names"])
        flat.mul_(1 - group["lr"] * group["weight_decay"])
        flat.sub_(direction, alpha=group["lr"])
