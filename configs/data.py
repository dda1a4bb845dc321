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
    """Refuse a URL that could hold a secret, because addresses go into logs and into the run's config.yaml."""
    if is_url(path) and SECRET.match(path):
        raise ValueError("a URL takes no password or ?query; put credentials in ~/.netrc, AWS_* variables or HF_TOKEN")
    return path


def _absolute(path: str) -> str:
    """Links are not resolved, as a name tells the format: the hub's cache links each tar to a blob with no suffix."""
    return path if is_url(path) or path == BUILT_IN_CORPUS else str(Path(path).expanduser().absolute())


class Source(Section):
    """One corpus of a mixture: where its shards are, and its weight."""

    model_config = ConfigDict(hide_input_in_errors=True)

    path: Name | Annotated[tuple[Name, ...], Field(min_length=1)]
    weight: PositiveFloat = 1.0
    # The keys below are for other tools' shards.
    tokenizer: Name | None = None
    eos: Name | None = None
    field: Name = "text"
    member: Name | None = None
    windows: bool | None = None  # whether the samples are packed sequences, and not documents
    ids: bool | None = None  # whether members of text hold token ids that were printed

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
    """Keys that are None keep their defaults. An error repeats no value, as a URL may hold a secret."""
    given = {key: value for key, value in keys.items() if value is not None}
    try:
        return Source(path=paths[0] if len(paths) == 1 else tuple(paths), **given)
    except ValidationError as error:
        detail = error.errors()[0]
        message = detail["msg"].removeprefix("Value error, ")
        if detail["loc"]:
            message = f"{detail['loc'][0]}: {message}"
        raise UserError(message) from None


def _absolute_tokenizer(name: str | None) -> str | None:
    """Only a folder is made absolute. Any other name is the built-in tokenizer's, or one on the hub."""
    if name and name != "bytes" and Path(name).is_dir():
        return _absolute(name)
    return name


def is_one_source(value: Any) -> bool:
    """Whether the value is a single source, and not a mapping from names to sources."""
    return not isinstance(value, dict) or isinstance(value.get("path"), str | list)


def _as_named_sources(value: Any) -> Any:
    """Bring every short form of `data.train` into the full one: a mapping from names to sources."""
    if value is None:
        raise ValueError("has no source; give one")
    sources = {ONLY_SOURCE: value} if is_one_source(value) else value
    if sources and all(name in Source.model_fields and isinstance(sources[name], str) for name in sources):
        raise ValueError(f"`{min(sources)}` is a key of a source; give `path` beside it")
    return {name: source if isinstance(source, dict | Source) else {"path": source} for name, source in sources.items()}


Sources = Annotated[dict[Name, Source], Field(min_length=1), BeforeValidator(_as_named_sources)]


class DataConfig(Section):
    train: Sources
    validation: Sources | None = None
    tokenizer: Name | None = None
    lanes: PositiveInt  # rows of the global batch
    chunk: PositiveInt  # the sequence length of one forward pass
    chunks_per_step: PositiveInt = 1  # gradient accumulation along time
    ramp: tuple[tuple[PositiveInt, PositiveInt], ...] = ()  # [last step, chunks a step until then]

    def chunks_at(self, step: int) -> int:
        return next((chunks for last, chunks in self.ramp if step <= last), self.chunks_per_step)

    def tokens_through(self, step: int) -> int:
        """Count the tokens in steps 1 to `step`."""
        ends = [0, *(min(last, step) for last, _ in self.ramp), step]
        chunks = sum((end - begin) * self.chunks_at(end) for begin, end in pairwise(ends))
        return self.lanes * self.chunk * chunks

    @property
    def held_out(self) -> dict[str, Source]:
        """The sources to evaluate on. Without `validation`, only the built-in corpus has a held-out part."""
        return self.validation or {name: one for name, one in self.train.items() if one.path == BUILT_IN_CORPUS}

    @property
    def tokens_per_step(self) -> int:
        """The size of the global batch in tokens, once the ramp is over."""
        return self.lanes * self.chunks_per_step * self.chunk

    def absolute(self) -> Self:
        """Return a copy with absolute paths, which means the same from any working folder."""
        update: dict[str, Any] = {"tokenizer": _absolute_tokenizer(self.tokenizer)}
        for key, sources in (("train", self.train), ("validation", self.validation)):
            if sources:
                update[key] = {name: source.absolute() for name, source in sources.items()}
        return self.model_copy(update=update)

    @model_validator(mode="after")
    def _ramp_rises(self) -> Self:
        steps = [last for last, _ in self.ramp]
        if steps != sorted(set(steps)) or any(chunks > self.chunks_per_step for _, chunks in self.ramp):
            raise ValueError(
                "ramp is [[last step, chunks a step], ...], with rising steps and no more chunks than "
                f"chunks_per_step={self.chunks_per_step}"
            )
        return self
