"""From a recipe or a YAML file, and dotted overrides, to a checked `Config`."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import yaml
from pydantic import ValidationError

from longcarry.configs.data import DataConfig
from longcarry.configs.errors import UserError
from longcarry.configs.explain import explained
from longcarry.configs.own_memory import OwnMemoryConfig, has_run, options_class, read_code, run_code
from longcarry.configs.pretrained import Pretrained, read_pretrained
from longcarry.configs.schema import Config, ModelConfig
from longcarry.configs.section import NonNegativeInt, Section
from longcarry.configs.tree import Tree, change_of, merge, parse, section_of

RECIPES = Path(__file__).parent / "recipes"
# These lie in a run folder.
RUN_CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
HISTORY = "history.jsonl"

NOT_GIVEN = "(not given)"  # the path of `data.train`, where a config may do without one


class Conversion(Section):
    seed: NonNegativeInt = 0
    model: ModelConfig


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load_config(
    source: str,
    overrides: Sequence[str] = (),
    vocab_size_of: Callable[[DataConfig], int] | None = None,
    trust_code: bool = False,
    needs_data: bool = True,
) -> Config:
    """`source` is a recipe's name, a YAML file or a run folder. Each override is `dotted.key=value`.

    `vocab_size_of` gives `model.vocab_size` where the config does not. `trust_code` lets the code of a user's memory
    run even though it is stored in a run or a trained model, and not named as a file. Without `needs_data`, a
    missing `data.train` is `NOT_GIVEN`.
    """
    path = _locate(source, Path())
    run_dir = str(path.parent) if is_run_config(path) else f"runs/{path.stem}"
    tree = _overridden({"run_dir": run_dir} | _read(path, derived=()), overrides)
    if not needs_data:
        tree = merge({"data": {"train": NOT_GIVEN}}, tree)
    model = section_of(tree, "model")
    window = ModelConfig.model_fields["window"].default
    if vocab_size_of and model and not (model.get("vocab_size") or model.get("init_from")):
        provisional = _resolve(Config, merge(tree, {"model": {"vocab_size": 1}}), window, trust_code)
        tree = merge(tree, {"model": {"vocab_size": vocab_size_of(provisional.data)}})
    return _resolve(Config, tree, window, trust_code)


def load_conversion(source: str, overrides: Sequence[str] = (), trust_code: bool = False) -> Conversion:
    """`source` is a trained model. Its whole context stays in the window, unless an override says otherwise."""
    for override in overrides:
        section = override.partition("=")[0].partition(".")[0]
        if section not in Conversion.model_fields:
            raise UserError(f"convert takes seed and the model.* keys, such as model.dsrn.stride=4; got {override!r}")
    tree = _overridden({"model": {"init_from": source}}, overrides)
    conversion = _resolve(Conversion, tree, sys.maxsize, trust_code)
    if conversion.model.init_from != source:
        raise UserError(f"the model to convert is {source}; leave out model.init_from")
    return conversion


def dump_config(config: Config) -> str:
    """Without `run_dir`, since a run is the folder that it lies in."""
    fields = config.model_dump(mode="json", exclude={"run_dir"})
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=1000)


def is_run_config(path: Path) -> bool:
    """Whether it is the config that a run keeps in its folder."""
    is_in_a_run = any(path.with_name(name).exists() for name in (HISTORY, METRICS))
    return path.name == RUN_CONFIG and path.is_file() and is_in_a_run


def _locate(source: str, folder: Path) -> Path:
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path
    if source in recipe_names():
        return RECIPES / f"{source}.yaml"
    if is_run_config(path / RUN_CONFIG):
        return path / RUN_CONFIG
    raise UserError(f"{source} is neither a file nor a recipe; the recipes are {', '.join(recipe_names())}")


def _read(path: Path, derived: tuple[Path, ...]) -> Tree:
    """The file, merged over its bases. `derived` holds the files that have it as a base."""
    if any(path.samefile(other) for other in derived):
        raise UserError(f"{path} is its own base")
    tree = parse(path.read_bytes(), str(path))
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold keys and values, such as `base: tiny`")
    if is_run_config(path):
        tree.pop("run_dir", None)  # a run is the folder that it lies in, wherever it lay before
    if not any(map(_came_with_a_run, (path, *derived))):
        _run_named_files(tree, path.parent)
    elif section_of(tree, "model", "memories"):
        # Only their own code could convert the options from text, so they keep the types that they were saved with.
        tree["model"]["memories"] = yaml.safe_load(path.read_bytes())["model"]["memories"]
    base = tree.pop("base", None)
    if base is None:
        return tree
    return merge(_read(_locate(str(base), path.parent), (*derived, path)), tree)


def _came_with_a_run(path: Path) -> bool:
    """Whoever made the run wrote such a file, so a memory that it names is not one that the user has asked for."""
    return is_run_config(path) or (path.name == RUN_CONFIG and path.with_name("checkpoints").exists())


def _overridden(tree: Tree, overrides: Sequence[str]) -> Tree:
    for override in overrides:
        change = change_of(override, tree)
        _run_named_files(change, Path())
        tree = merge(tree, change)
    return tree


def _run_named_files(tree: Tree, folder: Path) -> None:
    """Run the file of each memory that the user names here, and put its text into the tree."""
    for name, entry in section_of(tree, "model", "memories").items():
        if not isinstance(entry, dict) or not isinstance(entry.get("file"), str):
            continue
        path = (folder / Path(entry["file"]).expanduser()).absolute()
        if not path.is_file():
            if "code" in entry:  # a copy of a run's config, whose stored code needs no file
                continue
            raise UserError(f"model.memories.{name}.file: there is no file {path}")
        code = read_code(path)
        if entry.get("code", code) != code:
            raise UserError(
                f"model.memories.{name}.code differs from {path}. To run that file, remove the key code. To run the "
                "stored code, give the key file a name that no file has"
            )
        entry["file"] = str(path)
        entry["code"] = code
        run_code(OwnMemoryConfig(file=entry["file"], code=entry["code"]))


def _resolve[Resolved: (Config, Conversion)](
    schema: type[Resolved], tree: Tree, window: int, trust_code: bool
) -> Resolved:
    """`window` bounds that of a trained model with full attention."""
    source = None
    model = section_of(tree, "model")
    # A run's own config.yaml has every key, and so needs no trained model to resume.
    missing_keys = ModelConfig.model_fields.keys() - model.keys() - {"memories"}
    if model.get("init_from") and missing_keys:
        source = read_pretrained(str(model["init_from"]))
        tree = tree | {"model": _over_trained(model, source, window)}
    try:
        resolved = schema.model_validate(tree)
    except ValidationError as error:
        raise explained(error) from None
    if trust_code:
        resolved.model.run_stored_code()
    resolved = resolved.model_copy(update={"model": _with_checked_options(resolved.model)})
    if source:
        source.check(resolved.model)
    return resolved


def _over_trained(model: Tree, source: Pretrained, window: int) -> Tree:
    model = merge(source.defaults(window), model)
    if source.model.dsrn and isinstance(model["dsrn"], dict):  # its memory has already had its initial values
        model["dsrn"] |= source.model.dsrn.model_dump(include={"gate_bias_init", "half_life"})
    return model


def _with_checked_options(model: ModelConfig) -> ModelConfig:
    """Each user's memory whose code has run gets all its options written out, so that a run records them."""
    memories = dict(model.memories)
    for name, entry in model.memories.items():
        if not has_run(entry):
            continue
        schema = options_class(name, entry)
        try:
            options = schema.model_validate(entry.model_extra)
        except ValidationError as error:
            raise explained(error, schema, f"model.memories.{name}.") from None
        common = entry.model_dump(include=set(OwnMemoryConfig.model_fields))
        memories[name] = OwnMemoryConfig(**common, **options.model_dump(mode="json", by_alias=True))
    return model.model_copy(update={"memories": memories})
