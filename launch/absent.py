"""The sources whose shards have yet to be made, which `longcarry check` can do without."""

import os
import re
from itertools import takewhile
from pathlib import Path

from longcarry.configs.data import BUILT_IN_CORPUS, DataConfig, Source, is_url
from longcarry.configs.load import NOT_GIVEN

PATTERN = re.compile(r"[*{\[]")


def is_absent(source: Source) -> bool:
    """Only if nothing of it exists. Opening a URL, or a folder that lacks some files, says what is wrong with it."""
    return all(map(_is_absent, source.paths))


def absent_sources(data: DataConfig) -> list[str]:
    """A phrase on each."""
    phrases = []
    for key, sources in (("data.train", data.train), ("data.validation", data.validation or {})):
        for source in filter(is_absent, sources.values()):
            if source.path == NOT_GIVEN:
                phrases.append(f"{key} is not given")
            else:
                phrases.append(f"{key} names {', '.join(source.paths)}, which does not exist")
    return phrases


def without_absent_sources(data: DataConfig) -> DataConfig | None:
    """The sources that can be opened, if any. Held-out sets that are all that is left take the place of `train`."""
    train = _present(data.train)
    validation = _present(data.validation or {})
    if train:
        return data.model_copy(update={"train": train, "validation": validation or None})
    return data.model_copy(update={"train": validation, "validation": None}) if validation else None


def _present(sources: dict[str, Source]) -> dict[str, Source]:
    return {name: source for name, source in sources.items() if not is_absent(source)}


def _is_absent(path: str) -> bool:
    if path == BUILT_IN_CORPUS or is_url(path):
        return False
    before_any_pattern = takewhile(lambda part: not PATTERN.search(part), Path(path).expanduser().parts)
    return not os.path.lexists(Path(*before_any_pattern))
