"""Fields of JSON objects, which may be nested, and what to say when one is missing."""

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

DEFAULT_FIELD = "text"
FIELDS_NAMED = 20


def value_of(record: dict[str, Any], field: str) -> Any:
    """`doc.text` is the key of that name, or else `text` inside `doc`. Raises KeyError if there is neither."""
    if field in record:
        return record[field]
    for key, inner in record.items():
        if isinstance(inner, dict) and field.startswith(f"{key}."):
            return value_of(inner, field.removeprefix(f"{key}."))
    raise KeyError(field)


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def choose_among(fields: Sequence[str]) -> str:
    if not fields:
        return "no field holds text or token ids"
    more = f" and {len(fields) - FIELDS_NAMED:,} more" if len(fields) > FIELDS_NAMED else ""
    return f"choose one of {list(fields[:FIELDS_NAMED])}{more} with --field, or a source's `field`"


def other_fields(record: dict[str, Any]) -> str:
    """Advice that names only what can be read."""
    leaves = list(_leaves(record, ()))
    readable = [".".join(keys) for keys, value in leaves if isinstance(value, str) or (value and is_ids(value))]
    advice = choose_among(readable)
    for keys, value in leaves:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            path = "".join(f"[{json.dumps(key)}]" for key in keys)
            command = f"jq -c {shlex.quote(f'.{path}[]')}"
            return f"{advice}. If each item of {'.'.join(keys)!r} is a document, `{command}` makes JSON Lines of them"
    return advice


def _leaves(record: dict[str, Any], outer: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*outer, key))
        else:
            yield (*outer, key), value
