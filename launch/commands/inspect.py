"""Show what shards hold and check every byte of them, or show the text of one step of a run."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from longcarry.configs.data import command_line_source
from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config, recipe_names
from longcarry.configs.schema import Config
from longcarry.launch.arguments import positive

if TYPE_CHECKING:
    from longcarry.data.corpus import Corpus
    from longcarry.data.lanes import Cursor
    from longcarry.data.mixture import Mixture
    from longcarry.launch.trainer.checkpoint_format import Checkpoint
    from longcarry.launch.trainer.stream import Stream

SOURCE_OPTIONS = ("tokenizer", "eos", "field", "member", "windows")


class Logged(NamedTuple):
    """A run's tokens after a step."""

    in_all: int
    of_stream: int  # since the start, or since a branch changed the mixture, the lanes or the seed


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
        return load_config(str(path / "config.yaml"), [f"run_dir={path}", *overrides])
    is_config = path.suffix.lower() in (".yaml", ".yml") or (given in recipe_names() and not path.is_dir())
    return load_config(given, overrides) if is_config else None


def _survey(corpora: dict[str, "Corpus"], quick: bool) -> None:
    from longcarry.data.survey import counts, damage, describe

    faults = []
    for name, corpus in corpora.items():
        try:
            corpus.prepare()
            lines, is_whole = list(describe(corpus)), True
        except UserError as error:  # only the first; the others are found below
            lines, is_whole = [counts(corpus.manifest)], False
            faults.append(str(error))
        print(f"{name}: " + "\n".join(lines), flush=True)
        if not (quick and is_whole):
            faults += (found := damage(corpus, quick))
            print(f"integrity: {f'{len(found):,} DAMAGED shards' if found else 'every shard is intact'}", flush=True)
    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))


def _show_step(config: Config, mixture: "Mixture", step: int, lanes: list[int]) -> None:
    from longcarry.data.lanes import Lane
    from longcarry.data.replay import cursor_after, transcript

    if not all(0 <= lane < config.data.lanes for lane in lanes):
        raise UserError(f"--lane is from 0 to {config.data.lanes - 1}")
    log, tokenizer = _log(config), mixture.parts[0].corpus.load_tokenizer()
    saved, (begin, end) = _saved_cursors(config, mixture, log, step, lanes), _stretch(config, log, step)
    for lane in lanes:
        lane_of = partial(Lane, lane=lane, lanes=config.data.lanes, seed=config.seed)
        known = sum(place.taken for place in saved.get(lane, ()))
        cursor = cursor_after(mixture, lane_of, saved.get(lane), begin - known)
        text = transcript(mixture, lane_of, cursor, end - begin, tokenizer)
        print(f"⟦step {step}, lane {lane}: its tokens {begin:,} to {end - 1:,}⟧\n{text}", flush=True)


def _log(config: Config) -> dict[int, Logged]:
    path, log = Path(config.run_dir).expanduser() / "metrics.jsonl", {}
    for line in path.read_text().split("\n")[:-1] if path.exists() else []:
        values = json.loads(line)
        if tokens := sum(value for key, value in values.items() if key.startswith("data/tokens/")):
            log[values["step"]] = Logged(values["tokens"], tokens)
    return log


def _stretch(config: Config, log: dict[int, Logged], step: int) -> tuple[int, int]:
    """The tokens that a lane has had before and after the step. A run's log knows of branches and changed chunks."""
    data = config.data
    had = {logged: tokens.of_stream // data.lanes for logged, tokens in log.items()}

    def after(step: int) -> int:
        near = min(had, key=lambda logged: abs(logged - step), default=0)
        return had.get(near, 0) + (data.tokens_through(step) - data.tokens_through(near)) // data.lanes

    return after(step - 1) if step > 1 else 0, after(step)


def _saved_cursors(
    config: Config, mixture: "Mixture", log: dict[int, Logged], step: int, lanes: list[int]
) -> dict[int, "Cursor"]:
    """From the run's last checkpoint before the step, or else the one that it branched from. Empty at a fresh start."""
    from safetensors import safe_open

    from longcarry.launch.trainer.checkpoint_format import by_step, lane_file, read_checkpoint, verify
    from longcarry.launch.trainer.stream import stream_of

    now, origin = stream_of(config, mixture), config.checkpoint.branch_from
    checkpoint = None
    if paths := by_step(Path(config.run_dir).expanduser() / "checkpoints"):
        own = read_checkpoint(paths[max((saved for saved in paths if saved < step), default=min(paths))])
        if own.record.stream != now:
            raise UserError(
                f"{config.run_dir} was trained with other data, weights, lanes or seed; set another run_dir"
            )
        checkpoint, origin = own if own.record.step < step else None, own.record.branched_from
    if origin and step < min(log, default=step + 1):
        raise UserError(f"{config.run_dir} is a branch, and has not logged step {step}; inspect the run that did")
    if origin and checkpoint is None:
        checkpoint = _branch_point(Path(origin).expanduser(), now, log)
    if checkpoint is None:
        return {}
    cursors = {}
    for lane in lanes:
        verify(checkpoint, lane_file(lane))
        with safe_open(checkpoint.path / lane_file(lane), "numpy") as file:
            cursors[lane] = checkpoint.record.stream.carry_over(file.get_tensor("cursor").tolist(), now)
    return cursors


def _branch_point(origin: Path, now: "Stream", log: dict[int, Logged]) -> "Checkpoint | None":
    """Where a branch's cursors came from; None if they started afresh. The trunk may have gone on since."""
    from longcarry.launch.trainer.checkpoint_format import RECORD, by_step, read_checkpoint

    first = min(log)
    for path in reversed([*by_step(origin / "checkpoints").values()] or [origin] * (origin / RECORD).exists()):
        record = (checkpoint := read_checkpoint(path)).record
        if not record.stream.deals_as(now):
            return None
        # In the same mixture any earlier checkpoint leads there; in another, only the one that the counts start from.
        before = log[first].in_all - log[first].of_stream
        if record.step < first and (record.tokens == before or (record.stream == now and record.tokens > before)):
            return checkpoint
    raise UserError(
        f"this run branched from {origin}, and that checkpoint is gone; "
        "without it, only steps after the branch's own oldest checkpoint can be shown"
    )
