"""From a recipe or a YAML file, and dotted overrides, to a checked `Config`.

YAML gives only the structure. Scalars stay text until the schema converts them, so `1e-4` is a number where
a number is due, and `12:00:00` or `no` stays text where text is due.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from longcarry.configs.data import ONLY_SOURCE, DataConfig, Source, is_one_source
from longcarry.configs.errors import UserError
from longcarry.configs.pretrained import read_pretrained
from longcarry.configs.schema import Config, ModelConfig
from longcarry.configs.section import NonNegativeInt, Section

RECIPES = Path(__file__).parent / "recipes"
# In a run folder.
RUN_CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
HISTORY = "history.jsonl"
NULLS = ("~", "null", "Null", "NULL")
MIXTURES = ("data.train", "data.validation")  # replaced whole, or else no source could be left out
HINTS = {"data.train": "; make shards with `longcarry shard INPUT --out DIR --tokenizer NAME` and pass data.train=DIR"}


class Conversion(Section):
    seed: NonNegativeInt = 0
    model: ModelConfig


Tree = dict[str, Any]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_config(
    source: str, overrides: Sequence[str] = (), vocab_size_of: Callable[[DataConfig], int] | None = None
) -> Config:
    """`source` is a recipe's name, a YAML file or a run folder; each override is `dotted.key=value`.

    `vocab_size_of` gives `model.vocab_size` where the config does not.
    """
    path = _locate(source, Path())
    run_dir = str(path.parent) if is_run_config(path) else f"runs/{path.stem}"
    tree = _overridden({"run_dir": run_dir} | _read(path, seen=()), overrides)
    model = tree.get("model")
    window = ModelConfig.model_fields["window"].default
    if vocab_size_of and isinstance(model, dict) and not (model.get("vocab_size") or model.get("init_from")):
        data = _resolve(Config, _merge(tree, {"model": {"vocab_size": 1}}), window).data
        tree = _merge(tree, {"model": {"vocab_size": vocab_size_of(data)}})
    return _resolve(Config, tree, window)


def is_run_config(path: Path) -> bool:
    """Whether it is the config that a run keeps in its folder."""
    is_in_a_run = any(path.with_name(name).exists() for name in (HISTORY, METRICS))
    return path.name == RUN_CONFIG and path.is_file() and is_in_a_run


def load_conversion(source: str, overrides: Sequence[str] = ()) -> Conversion:
    """`source` is a trained model. Its whole context stays in the window, unless an override says otherwise."""
    for override in overrides:
        if override.partition("=")[0].partition(".")[0] not in Conversion.model_fields:
            raise UserError(f"convert takes seed and the model.* keys, such as model.dsrn.stride=4; got {override!r}")
    conversion = _resolve(Conversion, _overridden({"model": {"init_from": source}}, overrides), sys.maxsize)
    if conversion.model.init_from != source:
        raise UserError(f"the model to convert is {source}; leave out model.init_from")
    return conversion


def _overridden(tree: Tree, overrides: Sequence[str]) -> Tree:
    for override in overrides:
        tree = _override(tree, override)
    return tree


def _resolve[Resolved: (Config, Conversion)](schema: type[Resolved], tree: Tree, window: int) -> Resolved:
    model, source = tree.get("model"), None
    # A run's own config.yaml has every key, and so needs no source to resume.
    if isinstance(model, dict) and model.get("init_from") and ModelConfig.model_fields.keys() - model.keys():
        source = read_pretrained(str(model["init_from"]))
        model = _merge(source.defaults(window), model)
        if source.model.dsrn and isinstance(model["dsrn"], dict):  # its memory has had its initial values
            model["dsrn"] |= source.model.dsrn.model_dump(include={"gate_bias_init", "half_life"})
        tree = tree | {"model": model}
    try:
        resolved = schema.model_validate(tree)
    except ValidationError as error:
        raise UserError("\n".join(_explain(detail) for detail in error.errors())) from None
    if source:
        source.check(resolved.model)
    return resolved


def dump_config(config: Config) -> str:
    """Without `run_dir`, since a run is the folder that it lies in."""
    return yaml.safe_dump(config.model_dump(mode="json", exclude={"run_dir"}), sort_keys=False, allow_unicode=True)


def differences(key: str, then: Any, now: Any) -> Iterator[tuple[str, str]]:
    """Each dotted key that differs, with a phrase that says how."""
    if isinstance(then, dict) and isinstance(now, dict):
        for name in then | now:
            yield from differences(f"{key}.{name}".lstrip("."), then.get(name), now.get(name))
    elif then != now:
        yield key, f"{key} was {_as_typed(then)} and is now {_as_typed(now)}"


def _as_typed(value: Any) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _locate(source: str, folder: Path) -> Path:
    if (path := folder / Path(source).expanduser()).is_file():
        return path
    if source in recipe_names():
        return RECIPES / f"{source}.yaml"
    if is_run_config(path / RUN_CONFIG):
        return path / RUN_CONFIG
    raise UserError(f"{source} is neither a file nor a recipe; the recipes are {', '.join(recipe_names())}")


def _read(path: Path, seen: tuple[Path, ...]) -> Tree:
    if path.resolve() in seen:
        raise UserError(f"{path} is its own base")
    tree = _parse(path.read_bytes(), str(path))
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold keys and values, such as `base: tiny`")
    if is_run_config(path):
        tree.pop("run_dir", None)  # a run is the folder that it lies in, wherever it lay before
    if (base := tree.pop("base", None)) is None:
        return tree
    return _merge(_read(_locate(str(base), path.parent), (*seen, path.resolve())), tree)


def _parse(text: str | bytes, origin: str) -> Any:
    def build(node: yaml.Node, prefix: str) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item, prefix) for item in node.value]
        tree = {}
        for key, value in node.value:
            name, where = str(key.value), f"{origin}, line {key.start_mark.line + 1}"
            if name in tree:
                raise UserError(f"{where}: {prefix}{name} is given twice")
            if isinstance(value, yaml.ScalarNode) and value.style is None and not value.value:
                # YAML says null, but a section whose keys were all commented out would switch off in silence.
                raise UserError(f"{where}: {prefix}{name} has no value; give one, or null, or remove the key")
            tree[name] = build(value, f"{prefix}{name}.")
        return tree

    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None
    return root and build(root, "")


def _override(tree: Tree, override: str) -> Tree:
    key, equals, text = override.partition("=")
    if not (key and equals and text):
        raise UserError(f"an override is key=value, such as train.steps=100 or model.dsrn=null; got {override!r}")
    value: Any = _parse(text, key) if text[0] in "[{" or text in NULLS else text
    names = key.split(".")
    if names[2:] and (mixture := ".".join(names[:2])) in MIXTURES:
        sources = data.get(names[1]) if isinstance(data := tree.get("data"), dict) else None
        names, value = names[:2], _edit_source(mixture, sources, names[2:], value)
    return _merge(tree, _nest(names, value))


def _nest(names: list[str], value: Any) -> Any:
    return {names[0]: _nest(names[1:], value)} if names else value


def _edit_source(key: str, sources: Any, names: list[str], value: Any) -> Tree | None:
    """Add, change or drop one source, and keep the others, whichever way they were written."""

    def with_keys(source: Any) -> Any:
        return {"path": source} if isinstance(source, str | list) else source

    name, sources = names[0], sources or {}
    if is_one_source(sources):
        if name in Source.model_fields:
            return _merge(with_keys(sources), _nest(names, value))
        sources = {ONLY_SOURCE: sources}
    if names[1:] or value is not None:
        return sources | {name: _merge(with_keys(sources.get(name)), _nest(names[1:], value))}
    if name not in sources:
        raise UserError(f"{key} has no source {name} to drop; it has {', '.join(sources) or 'none'}")
    return {other: source for other, source in sources.items() if other != name} or None


def _merge(base: Any, over: Any, key: str = "") -> Any:
    if isinstance(base, dict) and isinstance(over, dict) and key not in MIXTURES:
        return base | {name: _merge(base.get(name), value, f"{key}.{name}".lstrip(".")) for name, value in over.items()}
    return over


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        yield from _keys_within(field.annotation, f"{prefix}{name}.")


def _keys_within(kind: Any, prefix: str) -> Iterator[str]:
    if isinstance(kind, type) and issubclass(kind, Section):
        yield from all_keys(kind, prefix)
    for inner in get_args(kind):
        yield from _keys_within(inner, f"{prefix}NAME." if get_origin(kind) is dict else prefix)


def _explain(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    match error["type"]:
        case "extra_forbidden":
            return _explain_unknown(key)
        case "missing":
            return f"{key} is required{HINTS.get(key, '')}"
        case "value_error":
            return f"{key}: {error['ctx']['error']}".removeprefix(": ")
        case "model_type":
            return f"{key} is a section with keys of its own, not the value {error['input']!r}"
    return f"{key}: {error['msg']}, not {'null' if error['input'] is None else repr(error['input'])}"


def _explain_unknown(key: str) -> str:
    known = [other.replace("NAME", ["", *key.split(".")][-2]) for other in all_keys()]
    if key in known:
        return f"{key}: in a YAML file, nest the parts of a dotted key"
    section, _, name = key.rpartition(".")
    close = [other for other in known if other.rpartition(".")[2] == name] or get_close_matches(key, known, 1, 0.8)
    if close:
        return f"unknown key {key}; did you mean {' or '.join(close)}?"
    siblings = [other for other in known if other.rpartition(".")[0] == section]
    return f"unknown key {key}; the keys there are {', '.join(siblings)}"
