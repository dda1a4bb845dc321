"""Show what shards hold and check every byte of them, or show the text of one step of a run."""

import argparse
from pathlib import Path

from longcarry.configs.data import command_line_source
from longcarry.configs.errors import UserError
from longcarry.configs.load import recipe_names
from longcarry.configs.schema import Config
from longcarry.launch.arguments import positive, read_config

SOURCE_OPTIONS = ("tokenizer", "eos", "field", "member", "windows", "ids")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="shards, as data.train takes them; or a YAML file, a recipe or a run folder")
    add("overrides", metavar="key=value", nargs="*", default=[], help="after a config; after shards, more shards")
    add("--quick", action="store_true", help="only count, and leave out the check of integrity")
    add("--step", metavar="N", type=positive, help="decode the batch of this step of a config")
    add("--lane", metavar="N", type=int, action="append", help="only this lane of it, from 0; may be repeated")
    add = parser.add_argument_group("for other tools' shards, as the keys of a source").add_argument
    add("--tokenizer", metavar="NAME")
    add("--eos", metavar="TOKEN")
    add("--field")
    add("--member", metavar="EXTENSION")
    add("--windows", action=argparse.BooleanOptionalAction)
    add("--ids", action=argparse.BooleanOptionalAction)


def run(options: argparse.Namespace) -> None:
    from longcarry.launch import inspection

    if options.lane and not options.step:
        raise UserError("--lane goes with --step")
    given = vars(options)
    source_keys = {key: given[key] for key in SOURCE_OPTIONS if given[key] is not None}
    config = _config(options.data, options.overrides)
    if config is None:
        if options.step:
            raise UserError(f"--step needs a YAML file, a recipe or a run folder, and {options.data} is none")
        source = command_line_source([options.data, *options.overrides], **source_keys)
        inspection.survey_source(options.data, source, options.quick)
    elif source_keys:
        key = min(source_keys)
        raise UserError(f"with a config, give --{key} as the key data.train.NAME.{key}")
    elif options.step:
        inspection.show_step(config, options.step, options.lane or list(range(config.data.lanes)))
    else:
        inspection.survey_config(config, options.quick)


def _config(given: str, overrides: list[str]) -> Config | None:
    """The config that DATA names, or None if it names shards."""
    path = Path(given).expanduser()
    if (path / "config.yaml").is_file() and (path / "checkpoints").is_dir():
        return read_config(str(path / "config.yaml"), [f"run_dir={path}", *overrides])
    is_config = path.suffix.lower() in (".yaml", ".yml") or (given in recipe_names() and not path.is_dir())
    return read_config(given, overrides) if is_config else None
