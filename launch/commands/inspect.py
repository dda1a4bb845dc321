"""Show what shards hold and check every byte of them, or show the text of one step of a run."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from longcarry.configs.data import Source
from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config, recipe_names
from longcarry.configs.schema import Config
from longcarry.launch.arguments import positive

if TYPE_CHECKING:
    from longcarry.data.corpus import Corpus
    from longcarry.data.lanes import Cursor
    from longcarry.data.mixture import Mixture

SOURCE_OPTIONS = ("tokenizer", "eos", "field", "member", "windows")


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


def run(options: argparse.Namespace) -> None:
    from longcarry.data.sources import open_source
    from longcarry.launch.trainer.corpora import open_corpora

    keys = {key: value for key in SOURCE_OPTIONS if (value := getattr(options, key)) is not None}
    if options.lane and not options.step:
        raise UserError("--lane goes with --step")
    if (config := _config(options.data, options.overrides)) is None:
        if options.step:
            raise UserError(f"--step needs a YAML file, a recipe or a run folder, and {options.data} is none")
        try:
            source = Source(path=(options.data, *options.overrides), **keys)
        except ValidationError as error:
            raise UserError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
        return _survey({options.data: open_source(source, 1, None)}, options.quick)
    if keys:
        raise UserError(f"with a config, give --{min(keys)} as the key data.train.NAME.{min(keys)}")
    with tempfile.TemporaryDirectory() as scratch:
        mixture, held_out = open_corpora(config, Path(scratch))
        if options.step:
            return _show_step(config, mixture, options.step, options.lane or list(range(config.data.lanes)))
        named = {f"data.train.{name}, {share:.1%} of the tokens": corpus for name, corpus, share in mixture.parts}
        _survey(named | {f"data.validation.{name}": corpus for name, corpus in held_out.items()}, options.quick)


def _config(given: str, overrides: list[str]) -> Config | None:
    path = Path(given).expanduser()
    if (path / "config.yaml").is_file() and (path / "checkpoints").is_dir():
        return load_config(str(path / "config.yaml"), [f"run_dir={path}", *overrides])
    is_config = path.suffix.lower() in (".yaml", ".yml") or (given in recipe_names() and not path.is_dir())
    return load_config(given, overrides) if is_config else None


def _survey(corpora: dict[str, "Corpus"], quick: bool) -> None:
    from longcarry.data.survey import damage, describe

    faults = []
    for name, corpus in corpora.items():
        print(f"{name}: " + "\n".join(describe(corpus)), flush=True)
        if not quick:
            faults += (found := damage(corpus))
            print(f"integrity: {f'{len(found):,} DAMAGED shards' if found else 'every shard is intact'}", flush=True)
    if faults:
        raise UserError("\n".join(faults))


def _show_step(config: Config, mixture: "Mixture", step: int, lanes: list[int]) -> None:
    from longcarry.data.lanes import Lane
    from longcarry.data.replay import cursor_after, transcript

    if not all(0 <= lane < config.data.lanes for lane in lanes):
        raise UserError(f"--lane is from 0 to {config.data.lanes - 1}")
    (begin, end), tokenizer = _stretch(config, step), mixture.parts[0].corpus.load_tokenizer()
    saved = _saved_cursors(config, mixture, step, lanes)
    for lane in lanes:
        lane_of = partial(Lane, lane=lane, lanes=config.data.lanes, seed=config.seed)
        known = sum(place.taken for place in saved.get(lane, ()))
        cursor = cursor_after(mixture, lane_of, saved.get(lane), begin - known)
        text = transcript(mixture, lane_of, cursor, end - begin, tokenizer)
        print(f"⟦step {step}, lane {lane}: its tokens {begin:,} to {end - 1:,}⟧\n{text}", flush=True)


def _stretch(config: Config, step: int) -> tuple[int, int]:
    """The tokens that a lane has had before and after the step. A run's log knows of branches and changed chunks."""
    data, log = config.data, Path(config.run_dir).expanduser() / "metrics.jsonl"
    had = {}
    for line in log.read_text().split("\n")[:-1] if log.exists() else []:
        values = json.loads(line)
        if tokens := sum(value for key, value in values.items() if key.startswith("data/tokens/")):
            had[values["step"]] = tokens // data.lanes
    if config.checkpoint.branch_from and step < min(had, default=step + 1):
        raise UserError(f"{config.run_dir} is a branch, and has not logged step {step}; inspect the run that did")

    def after(step: int) -> int:
        near = min(had, key=lambda logged: abs(logged - step), default=0)
        return had.get(near, 0) + (data.tokens_through(step) - data.tokens_through(near)) // data.lanes

    return after(step - 1) if step > 1 else 0, after(step)


def _saved_cursors(config: Config, mixture: "Mixture", step: int, lanes: list[int]) -> dict[int, "Cursor"]:
    """From the last checkpoint before the step, if there is one, to shorten the way."""
    from safetensors import safe_open

    from longcarry.data.lanes import Place
    from longcarry.launch.trainer.checkpoint_format import by_step, lane_file, read_checkpoint, verify

    if not (paths := by_step(Path(config.run_dir).expanduser() / "checkpoints")):
        return {}
    checkpoint = read_checkpoint(paths[max((saved for saved in paths if saved < step), default=min(paths))])
    then, now = checkpoint.record.stream, [(corpus.manifest.fingerprint, share) for _, corpus, share in mixture.parts]
    sources = [(source.fingerprint, source.share) for source in then.sources.values()]
    if (sources, then.lanes, then.seed) != (now, config.data.lanes, config.seed):
        raise UserError(f"{config.run_dir} was trained with other data, weights, lanes or seed; set another run_dir")
    cursors = {}
    for lane in lanes if checkpoint.record.step < step else []:
        verify(checkpoint, lane_file(lane))
        with safe_open(checkpoint.path / lane_file(lane), "numpy") as file:
            cursors[lane] = tuple(Place(*row) for row in file.get_tensor("cursor").tolist())
    return cursors
