"""The `data` section of a configuration."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from longcarry.configs.section import Name, PositiveInt, Section

BUILT_IN_CORPUS = "python-stdlib"
ONLY_SOURCE = "main"  # the name of a source that was given as a bare path


class Source(Section):
    path: Name
    weight: PositiveFloat = 1.0

    def absolute(self) -> Self:
        if self.path == BUILT_IN_CORPUS:
            return self
        return self.model_copy(update={"path": str(Path(self.path).expanduser().resolve())})


def _named(value: Any) -> Any:
    sources = value if isinstance(value, dict) else {ONLY_SOURCE: value}
    return {name: source if isinstance(source, dict | Source) else {"path": source} for name, source in sources.items()}


Sources = Annotated[dict[Name, Source], Field(min_length=1), BeforeValidator(_named)]


class DataConfig(Section):
    train: Sources
    validation: Sources | None = None
    tokenizer: Name | None = None
    lanes: PositiveInt
    chunk: PositiveInt
    chunks_per_step: PositiveInt = 1
    ramp: tuple[tuple[PositiveInt, PositiveInt], ...] = ()  # [last step, chunks a step until then]

    def chunks_at(self, step: int) -> int:
        return next((chunks for last, chunks in self.ramp if step <= last), self.chunks_per_step)

    def tokens_through(self, step: int) -> int:
        """In steps 1 to `step`."""
        ends = [0, *(min(last, step) for last, _ in self.ramp), step]
        return self.lanes * self.chunk * sum((end - begin) * self.chunks_at(end) for begin, end in pairwise(ends))

    @property
    def tokens_per_step(self) -> int:
        """After the ramp."""
        return self.lanes * self.chunks_per_step * self.chunk

    def absolute(self) -> Self:
        """The same data from any working folder."""
        given = {"train": self.train, "validation": self.validation}
        moved = {key: {name: one.absolute() for name, one in many.items()} for key, many in given.items() if many}
        return self.model_copy(update=moved)

    @model_validator(mode="after")
    def _ramp_rises(self) -> Self:
        steps = [last for last, _ in self.ramp]
        if steps != sorted(set(steps)) or any(chunks > self.chunks_per_step for _, chunks in self.ramp):
            raise ValueError(
                "ramp is [[last step, chunks a step], ...], with rising steps and no more chunks than "
                f"chunks_per_step={self.chunks_per_step}"
            )
        return self
