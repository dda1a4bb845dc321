"""Look up a field of a JSON object, which may be nested, and give advice when it is missing."""

import json
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

DEFAULT_FIELD = "text"
FIELDS_NAMED = 20  # at most, in one message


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


def suggest_fields(record: dict[str, Any]) -> str:
    """Advise on a record that lacks the wanted field, naming only the fields that can be read."""
    leaves = list(_leaves(record, ()))
    readable = [".".join(keys) for keys, value in leaves if _is_readable(value)]
    advice = choose_among(readable)
    for keys, value in leaves:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            path = "".join(f"[{json.dumps(key)}]" for key in keys)
            command = f"jq -c {shlex.quote(f'.{path}[]')}"
            return f"{advice}. If each item of {'.'.join(keys)!r} is a document, `{command}` makes JSON Lines of them"
    return advice


def _is_readable(value: Any) -> bool:
    return isinstance(value, str) or (is_ids(value) and len(value) > 0)


def _leaves(record: dict[str, Any], outer: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each value that is not an object, with the keys that lead to it."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*outer, key))
        else:
            yield (*outer, key), value
