"""AdamW, with Muon for the hidden matrices as an option, on the flat partitions that ZeRO hands an optimizer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from longcarry.configs.schema import OptimizerConfig
from longcarry.model.weights import part_of

GROUPS = ("backbone", "memory")
MOMENTS = ("exp_avg", "exp_avg_sq")
MOMENTUM, DIRECTION = MOMENTS  # what Muon keeps in the two; the second is scratch
NOT_HIDDEN = ("embed_tokens.weight", "lm_head.weight", "W_alpha", "W_gamma")
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def group_of(name: str) -> str:
    """Each group has a rate, a warm-up and a count of updates of its own."""
    return "backbone" if part_of(name) == "backbone" else "memory"


def learns(name: str, backbone_is_frozen: bool) -> bool:
    return not (backbone_is_frozen and group_of(name) == "backbone")


def takes_muon(config: OptimizerConfig, name: str, shape: Sequence[int]) -> bool:
    return config.name == "muon" and len(shape) == 2 and not name.endswith(NOT_HIDDEN)


def orthogonalised(matrix: Tensor) -> Tensor:
    """With singular values near 1, then scaled to the size of an AdamW update, so that one rate serves both.

    torch's own iteration is always in bf16, which would make an fp32 run depend on its layout.
    """
    tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], NEWTON_SCHULZ
    x = (matrix.T if tall else matrix) / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if tall else x) * (0.2 * max(matrix.shape) ** 0.5)


class Optimizer(torch.optim.Optimizer):
    """DeepSpeed's own Muon clips and reports the norm of the update, not of the gradient, so it is not used."""

    def __init__(
        self, config: OptimizerConfig, parameters: Mapping[str, Tensor], shapes: Mapping[str, Sequence[int]],
        spacers: Mapping[str, Tensor], orthogonalise: Callable[[list[str]], None],
    ) -> None:  # fmt: skip
        """Each of `spacers` is laid behind the parameter that it is named for.

        `orthogonalise` replaces the DIRECTION of the named matrices, whose parts lie on many ranks.
        """
        self.config, self._orthogonalise = config, orthogonalise
        members: dict[tuple[bool, bool, str], list[str]] = {}
        for name, shape in shapes.items():
            if parameters[name].requires_grad:
                # Norms, biases, lambda and the MoDA strengths are exactly the vectors.
                members.setdefault((takes_muon(config, name, shape), len(shape) > 1, group_of(name)), []).append(name)

        def laid_out(names: list[str]) -> list[Tensor]:
            return [table[name] for name in names for table in (parameters, spacers) if name in table]

        groups = [
            {"params": laid_out(names), "names": names, "group": group, "muon": muon}
            | {"weight_decay": config.weight_decay if decays else 0.0}
            for (muon, decays, group), names in sorted(members.items())
        ]
        super().__init__(groups, {"lr": 0.0})

    def allocate(self) -> None:
        """For ZeRO 1 and 2, which link their accessors to the moments after the first group's step, and only then."""
        for flat in (flat for group in self.param_groups for flat in group["params"]):
            self._moments(flat)

    def _moments(self, flat: Tensor) -> list[Tensor]:
        self.state[flat] = self.state[flat] or {slot: torch.zeros_like(flat) for slot in MOMENTS}
        return [self.state[flat][slot] for slot in MOMENTS]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for flat in group["params"]:
                (self._muon if group["muon"] else self._adamw)(group, flat, *self._moments(flat))

    def _adamw(self, group: dict[str, Any], flat: Any, *moments: Any) -> None:
        (beta1, beta2), done = self.config.betas, flat.new_full((), group["updates"])
        adamw(
            [flat], [flat.grad], [moments[0]], [moments[1]], [], [done], fused=True, amsgrad=False, maximize=False,
            beta1=beta1, beta2=beta2, lr=group["lr"], weight_decay=group["weight_decay"], eps=self.config.eps,
        )  # fmt: skip

    def _muon(self, group: dict[str, Any], flat: Any, momentum: Any, direction: Any) -> None:
        momentum.lerp_(flat.grad, 1 - self.config.momentum)
        if group["lr"]:  # so not in an engine's first step, before which ZeRO's accessors do not work
            torch.lerp(flat.grad, momentum, self.config.momentum, out=direction)  # Nesterov's
            self._orthogonalise(group["names"])
            flat.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
