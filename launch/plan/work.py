"""One rank's work in one step: its passes, and the parameters that they go through."""

import math
from typing import NamedTuple

from longcarry.configs.schema import Config
from longcarry.data.loader.layout import Layout, layout_of
from longcarry.launch.engine.settings import ranks_per_copy
from longcarry.launch.optim.optimizer import takes_muon
from longcarry.launch.runtime.precision import DTYPES
from longcarry.model.claims import Claim, claims_of
from longcarry.model.weights import shapes_of


class Parameter(NamedTuple):
    shape: tuple[int, ...]
    size: int
    muon: bool
    claim: Claim


class Work(NamedTuple):
    config: Config
    ranks: int
    layout: Layout  # of the first rank, which has the most lanes
    parameters: dict[str, Parameter]
    chunks: int  # of each lane
    frozen: bool = False  # whether the backbone is

    @property
    def width(self) -> int:
        """The bytes of a value in the working precision."""
        return DTYPES[self.config.train.precision].itemsize

    @property
    def length(self) -> int:
        """The tokens in each row of a pass."""
        return self.layout.split.length(self.config.data.chunk)

    @property
    def tokens(self) -> int:
        """Of a pass."""
        return self.layout.rows * self.length

    @property
    def passes(self) -> int:
        """Each runs forward and backward."""
        return len(self.layout.groups) * self.layout.split.rounds(self.chunks)

    @property
    def extra_forwards(self) -> int:
        """`exact` first runs forward, without the head, over all rounds but a group's last."""
        return self.passes - len(self.layout.groups) if self.config.train.carry == "exact" else 0

    @property
    def gradient_crosses_ranks(self) -> bool:
        """Under context parallelism it does, unless every border in the ring is a cut that stops it."""
        split = self.layout.split
        return split.ranks > 1 and not split.stops_gradient(self.config.train.carry)

    @property
    def learning(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters.values() if parameter.claim.learns(self.frozen)]

    @property
    def values(self) -> int:
        """In all parameters."""
        return sum(parameter.size for parameter in self.parameters.values())

    @property
    def learning_values(self) -> int:
        return sum(parameter.size for parameter in self.learning)

    @property
    def muon_values(self) -> int:
        return sum(parameter.size for parameter in self.learning if parameter.muon)

    @property
    def table_values(self) -> int:
        """In the embedding, and so in the head."""
        return self.config.model.vocab_size * self.config.model.hidden_size

    @property
    def ranks_per_copy(self) -> int | None:
        return ranks_per_copy(self.config, self.ranks)

    def with_train(self, **keys: object) -> "Work":
        """The same work under other values of `train` keys. They must be keys that leave the layout as it is."""
        train = self.config.train.model_copy(update=keys)
        return self._replace(config=self.config.model_copy(update={"train": train}))


def work_of(config: Config, ranks: int) -> Work:
    """A step after any ramp, in which the backbone learns."""
    claims = claims_of(config.model)
    parameters = {}
    for name, shape in shapes_of(config.model).items():
        parameters[name] = Parameter(tuple(shape), math.prod(shape), takes_muon(config, name, shape), claims[name])
    return Work(config, ranks, layout_of(config, 0, ranks), parameters, config.data.chunks_per_step)
