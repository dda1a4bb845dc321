"""The `data` section of a configuration."""

import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, ValidationError, model_validator

from longcarry.configs.errors import UserError
from longcarry.configs.section import Name, PositiveInt, Section

BUILT_IN_CORPUS = "python-stdlib"
ONLY_SOURCE = "main"  # the name of a source that was given as a bare path
SECRET = re.compile(
    r"(?!hf:)[^:]+://[^/]*@"  # a user; in the hub's addresses, @ names a revision
    r"|[^:]+://[^/:\[]*:(?!\d{1,5}/).*@"  # a password, which may hold a slash, in the place of a port
    r"|.*\?"
)


def is_url(path: str) -> bool:
    return "://" in path and re.match(r"[a-z][a-z0-9+]*://", path) is not None


def without_credentials(path: str) -> str:
    """Addresses go into logs and the run's config.yaml, so one that could hold a secret is refused."""
    if is_url(path) and SECRET.match(path):
        raise ValueError("a URL takes no password or ?query; put credentials in ~/.netrc, AWS_* variables or HF_TOKEN")
    return path


def _absolute(path: str) -> str:
    """Links stay, as their names tell what a file is: the hub's cache links each tar to a blob without a suffix."""
    return path if is_url(path) or path == BUILT_IN_CORPUS else str(Path(path).expanduser().absolute())


class Source(Section):
    model_config = ConfigDict(hide_input_in_errors=True)

    path: Name | Annotated[tuple[Name, ...], Field(min_length=1)]
    weight: PositiveFloat = 1.0
    # The rest is for other tools' shards.
    tokenizer: Name | None = None
    eos: Name | None = None
    field: Name = "text"
    member: Name | None = None
    windows: bool | None = None
    ids: bool | None = None

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path

    def absolute(self) -> Self:
        path = _absolute(self.path) if isinstance(self.path, str) else tuple(map(_absolute, self.path))
        return self.model_copy(update={"path": path, "tokenizer": _absolute_tokenizer(self.tokenizer)})

    @model_validator(mode="after")
    def _no_secrets(self) -> Self:
        for path in self.paths:
            without_credentials(path)
        return self


def command_line_source(paths: Sequence[str], **keys: Any) -> Source:
    """Keys that are None keep their defaults. A refusal repeats no value, as a URL may hold a secret."""
    given = {key: value for key, value in keys.items() if value is not None}
    try:
        return Source(path=paths[0] if len(paths) == 1 else tuple(paths), **given)
    except ValidationError as error:
        detail = error.errors()[0]
        raise UserError(
            ": ".join([*map(str, detail["loc"][:1]), detail["msg"].removeprefix("Value error, ")])
        ) from None


def _absolute_tokenizer(name: str | None) -> str | None:
    return _absolute(name) if name and name != "bytes" and Path(name).is_dir() else name  # or else it is a hub name


def is_one_source(value: Any) -> bool:
    """As opposed to several by name."""
    return not isinstance(value, dict) or isinstance(value.get("path"), str | list)


def _named(value: Any) -> Any:
    if value is None:
        raise ValueError("has no source; give one")
    sources = {ONLY_SOURCE: value} if is_one_source(value) else value
    if sources and all(name in Source.model_fields and isinstance(sources[name], str) for name in sources):
        raise ValueError(f"`{min(sources)}` is a key of a source; give `path` beside it")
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
    def held_out(self) -> dict[str, Source]:
        """The built-in corpus has a held-out part of its own."""
        return self.validation or {name: one for name, one in self.train.items() if one.path == BUILT_IN_CORPUS}

    @property
    def tokens_per_step(self) -> int:
        """After the ramp."""
        return self.lanes * self.chunks_per_step * self.chunk

    def absolute(self) -> Self:
        """The same data from any working folder."""
        given = {"train": self.train, "validation": self.validation}
        moved = {key: {name: one.absolute() for name, one in many.items()} for key, many in given.items() if many}
        return self.model_copy(update=moved | {"tokenizer": _absolute_tokenizer(self.tokenizer)})

    @model_validator(mode="after")
    def _ramp_rises(self) -> Self:
        steps = [last for last, _ in self.ramp]
        if steps != sorted(set(steps)) or any(chunks > self.chunks_per_step for _, chunks in self.ramp):
            raise ValueError(
                "ramp is [[last step, chunks a step], ...], with rising steps and no more chunks than "
                f"chunks_per_step={self.chunks_per_step}"
            )
        return self
