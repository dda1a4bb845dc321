"""A config before it is checked: nested dictionaries from YAML, and dotted overrides to them.

YAML gives only the structure. Scalars stay text until the schema converts them, so `1e-4` is a number where
a number is due, and `12:00:00` or `no` stays text where text is due.
"""

from typing import Any

import yaml

from longcarry.configs.data import ONLY_SOURCE, Source, is_one_source
from longcarry.configs.errors import UserError

Tree = dict[str, Any]

NULLS = ("~", "null", "Null", "NULL")
MIXTURES = ("data.train", "data.validation")  # these are replaced whole, or else no source could be left out


def parse(text: str | bytes, origin: str) -> Any:
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None
    return None if root is None else _build(root, origin, prefix="")


def _build(node: yaml.Node, origin: str, prefix: str) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_build(item, origin, prefix) for item in node.value]
    tree = {}
    for key, value in node.value:
        name = str(key.value)
        where = f"{origin}, line {key.start_mark.line + 1}"
        if name in tree:
            raise UserError(f"{where}: {prefix}{name} is given twice")
        if isinstance(value, yaml.ScalarNode) and value.style is None and not value.value:
            # YAML says null, but a section whose keys were all commented out would switch off in silence.
            raise UserError(f"{where}: {prefix}{name} has no value; give one, or null, or remove the key")
        tree[name] = _build(value, origin, f"{prefix}{name}.")
    return tree


def merge(base: Any, over: Any, key: str = "") -> Any:
    """`over` wins. Sections are merged key by key, and all else is replaced."""
    if not (isinstance(base, dict) and isinstance(over, dict)) or key in MIXTURES:
        return over
    merged = dict(base)
    for name, value in over.items():
        merged[name] = merge(base.get(name), value, f"{key}.{name}".lstrip("."))
    return merged


def change_of(override: str, tree: Tree) -> Tree:
    """What to merge into `tree` for one `dotted.key=value`."""
    key, equals, text = override.partition("=")
    if not (key and equals and text):
        raise UserError(f"an override is key=value, such as train.steps=100 or model.dsrn=null; got {override!r}")
    is_yaml = text[0] in "[{" or text in NULLS
    value = parse(text, key) if is_yaml else text
    names = key.split(".")
    mixture = ".".join(names[:2])
    if len(names) > 2 and mixture in MIXTURES:
        sources = section_of(tree, "data").get(names[1])
        return _nest(names[:2], _edit_source(mixture, sources, names[2:], value))
    return _nest(names, value)


def section_of(tree: Tree, *names: str) -> Tree:
    """The section at that path, or an empty one if there is anything else there. The schema reports that later."""
    for name in names:
        inner = tree.get(name)
        tree = inner if isinstance(inner, dict) else {}
    return tree


def _nest(names: list[str], value: Any) -> Any:
    return {names[0]: _nest(names[1:], value)} if names else value


def _edit_source(key: str, sources: Any, names: list[str], value: Any) -> Tree | None:
    """Add, change or drop one source, and keep the others, whichever way they were written."""
    name, *inner_names = names
    sources = sources or {}
    if is_one_source(sources):
        if name in Source.model_fields:
            return merge(_with_keys(sources), _nest(names, value))
        sources = {ONLY_SOURCE: sources}
    if inner_names or value is not None:
        return sources | {name: merge(_with_keys(sources.get(name)), _nest(inner_names, value))}
    if name not in sources:
        raise UserError(f"{key} has no source {name} to drop; it has {', '.join(sources) or 'none'}")
    return {other: source for other, source in sources.items() if other != name} or None


def _with_keys(source: Any) -> Any:
    """A source may be written as its path alone."""
    return {"path": source} if isinstance(source, str | list) else source
