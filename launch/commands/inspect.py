"""Show what shards hold and check every byte of them, or show the text of one step of a run."""

import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from longcarry.configs.data import command_line_source
from longcarry.configs.errors import UserError
from longcarry.configs.load import recipe_names
from longcarry.configs.schema import Config
from longcarry.launch.arguments import positive, read_config

if TYPE_CHECKING:
    from longcarry.data.loader.mixture import Mixture
    from longcarry.data.shards.corpus import Corpus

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
    from longcarry.data.shards.sources import open_source
    from longcarry.launch.corpora import open_corpora

    keys = {key: value for key in SOURCE_OPTIONS if (value := getattr(options, key)) is not None}
    if options.lane and not options.step:
        raise UserError("--lane goes with --step")
    if (config := _config(options.data, options.overrides)) is None:
        if options.step:
            raise UserError(f"--step needs a YAML file, a recipe or a run folder, and {options.data} is none")
        source = command_line_source([options.data, *options.overrides], **keys)
        return _survey({options.data: open_source(source, 1, None, prepare=False)}, options.quick)
    if keys:
        raise UserError(f"with a config, give --{min(keys)} as the key data.train.NAME.{min(keys)}")
    with tempfile.TemporaryDirectory() as scratch:
        mixture, held_out = open_corpora(config, Path(scratch), prepare=bool(options.step))
        if options.step:
            return _show_step(config, mixture, options.step, options.lane or list(range(config.data.lanes)))
        named = {f"data.train.{name}, {share:.1%} of the tokens": corpus for name, corpus, share in mixture.parts}
        _survey(named | {f"data.validation.{name}": corpus for name, corpus in held_out.items()}, options.quick)


def _config(given: str, overrides: list[str]) -> Config | None:
    path = Path(given).expanduser()
    if (path / "config.yaml").is_file() and (path / "checkpoints").is_dir():
        return read_config(str(path / "config.yaml"), [f"run_dir={path}", *overrides])
    is_config = path.suffix.lower() in (".yaml", ".yml") or (given in recipe_names() and not path.is_dir())
    return read_config(given, overrides) if is_config else None


def _survey(corpora: dict[str, "Corpus"], quick: bool) -> None:
    from longcarry.data.shards.inspection import describe, find_damage, summary_line

    faults = []
    for name, corpus in corpora.items():
        try:
            corpus.prepare()
            lines, is_whole = list(describe(corpus)), True
        except UserError as error:  # only the first; the others are found below
            lines, is_whole = [summary_line(corpus.manifest)], False
            faults.append(str(error))
        print(f"{name}: " + "\n".join(lines), flush=True)
        if not (quick and is_whole):
            faults += (found := find_damage(corpus, quick))
            print(f"integrity: {f'{len(found):,} DAMAGED shards' if found else 'every shard is intact'}", flush=True)
    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))


def _show_step(config: Config, mixture: "Mixture", step: int, lanes: list[int]) -> None:
    from longcarry.data.loader.replay import transcript
    from longcarry.launch.checkpoint.format import despite_pruning
    from longcarry.launch.run.replay import Retraced

    if not all(0 <= lane < config.data.lanes for lane in lanes):
        raise UserError(f"--lane is from 0 to {config.data.lanes - 1}")
    retraced = despite_pruning(lambda: Retraced(config, config.run_folder, mixture, step))
    tokenizer = mixture.parts[0].corpus.load_tokenizer()
    for lane in lanes:
        lane_of, cursor = retraced.lane(lane)
        text = transcript(mixture, lane_of, cursor, retraced.end - retraced.begin, tokenizer)
        heading = f"step {step}, lane {lane}: its tokens {retraced.begin:,} to {retraced.end - 1:,}"
        print(f"⟦{heading}⟧\n{text}", flush=True)
