"""The results of pricing, as they travel from the null GPU's process to the report."""

from dataclasses import dataclass, field

KINDS = PRODUCTS, ATTENTION, COMPILED, WRITTEN, EAGER = (
    "library products",
    "softmax attention",
    "compiled",
    "written in Triton",
    "eager",
)


@dataclass
class Line:
    """All calls of one kernel."""

    kind: str
    name: str
    calls: int = 0
    launches: int = 0  # One call of a torch operation can launch several kernels.
    traffic: float = 0.0  # in bytes
    flops: float = 0.0
    seconds: float = 0.0


@dataclass
class Bill:
    lines: list[Line] = field(default_factory=list)  # the costliest first
    host_seconds: float = 0.0
    repeats: int = 1  # The lines cover so many passes, where these differ. All else is for one.

    def ms(self, kind: str | None = None) -> float:
        seconds = sum(line.seconds for line in self.lines if kind in (None, line.kind))
        return 1000 * seconds / self.repeats

    @property
    def launches(self) -> float:
        return sum(line.launches for line in self.lines) / self.repeats


@dataclass
class Price:
    """Of one case."""

    tokens: int  # in a pass
    one_pass: Bill
    peak_memory: int  # in bytes
    update: Bill | None = None
    optimizer: str = ""
    replay_seconds: float | None = None  # the host's time for a pass from the CUDA graph, if the trainer uses one
