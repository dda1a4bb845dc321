"""Say in a user's words what is wrong with a config, or how it differs from another."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from longcarry.configs.errors import UserError
from longcarry.configs.own_memory import is_code_key
from longcarry.configs.schema import Config
from longcarry.configs.section import Section

HINTS = {"data.train": "; make shards with `longcarry shard INPUT --out DIR --tokenizer NAME` and pass data.train=DIR"}


def explained(error: ValidationError, section: type[Section] = Config, prefix: str = "") -> UserError:
    """`error` came from checking `section`, whose keys all begin with `prefix`."""
    known = list(all_keys(section, prefix))
    return UserError("\n".join(_explain(detail, prefix, known) for detail in error.errors()))


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        yield from _keys_within(field.annotation, f"{prefix}{name}.")


def _keys_within(kind: Any, prefix: str) -> Iterator[str]:
    if isinstance(kind, type) and issubclass(kind, Section):
        yield from all_keys(kind, prefix)
    for inner in get_args(kind):
        yield from _keys_within(inner, f"{prefix}NAME." if get_origin(kind) is dict else prefix)


def _explain(error: ErrorDetails, prefix: str, known: list[str]) -> str:
    key = prefix + ".".join(str(part) for part in error["loc"] if part != "[key]")
    match error["type"]:
        case "extra_forbidden":
            return _explain_unknown(key, known)
        case "missing":
            return f"{key} is required{HINTS.get(key, '')}"
        case "value_error":
            return f"{key.rstrip('.')}: {error['ctx']['error']}".removeprefix(": ")
        case "model_type":
            return f"{key} is a section with keys of its own, not the value {error['input']!r}"
    given = "null" if error["input"] is None else repr(error["input"])
    return f"{key}: {error['msg']}, not {given}"


def _explain_unknown(key: str, known: list[str]) -> str:
    section, _, name = key.rpartition(".")
    known = [other.replace("NAME", section.rpartition(".")[2]) for other in known]
    if key in known:
        return f"{key}: in a YAML file, nest the parts of a dotted key"
    in_another_section = [other for other in known if other.rpartition(".")[2] == name]
    if close := in_another_section or get_close_matches(key, known, n=1, cutoff=0.8):
        return f"unknown key {key}; did you mean {' or '.join(close)}?"
    siblings = [other for other in known if other.rpartition(".")[0] == section]
    return f"unknown key {key}; the keys there are {', '.join(siblings) or 'none'}"


def differences(key: str, then: Any, now: Any) -> Iterator[tuple[str, str]]:
    """Each dotted key that differs, with a phrase that says how."""
    if isinstance(then, dict) and isinstance(now, dict):
        for name in then | now:
            yield from differences(f"{key}.{name}".lstrip("."), then.get(name), now.get(name))
    elif then != now and is_code_key(key):
        yield key, f"{key}, the text of that memory's file, has changed"
    elif then != now:
        yield key, f"{key} was {_as_typed(then)} and is now {_as_typed(now)}"


def _as_typed(value: Any) -> str:
    if isinstance(value, dict):
        return str({name: inner for name, inner in value.items() if name != "code"})
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
