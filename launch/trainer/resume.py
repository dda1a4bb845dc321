"""Find the checkpoint that a run goes on from, and refuse a config under which it would mean something else."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.configs.load import differences
from longcarry.configs.schema import Config
from longcarry.data.mixture import Mixture
from longcarry.launch.model_tokenizer import tokenizer_of_checkpoint
from longcarry.launch.trainer.checkpoint_format import (
    Checkpoint,
    Damaged,
    by_step,
    read_checkpoint,
    verify,
)
from longcarry.launch.trainer.files import absolute, replace_durably
from longcarry.launch.trainer.ranks import Ranks
from longcarry.launch.trainer.stream import stream_of


def checkpoint_to_resume(run_dir: Path, config: Config, mixture: Mixture, ranks: Ranks) -> Checkpoint | None:
    """The run's newest whole checkpoint; before it has one, that of `checkpoint.branch_from`, if any."""
    own = ranks.first_says(lambda: list(by_step(run_dir / "checkpoints").values()))
    if own:
        found = _newest_whole(own, ranks)
        if changes := [*_model_changes(found, config, mixture), *_stream_changes(found, config, mixture)]:
            raise UserError(
                f"cannot resume {run_dir}: {'; '.join(changes)}. Change that back, or choose another run_dir"
            )
        if absolute(config.checkpoint.branch_from) not in (None, found.record.branched_from):
            raise UserError(
                f"{run_dir} holds a run that did not branch from {config.checkpoint.branch_from}; "
                "give the branch a run_dir of its own, or resume with checkpoint.branch_from=null"
            )
        if ranks.is_first:
            for damaged in own[own.index(found.path) + 1 :]:
                _set_aside(damaged)
        return found
    if config.checkpoint.branch_from is None:
        return None
    source = Path(config.checkpoint.branch_from).expanduser()
    if not source.is_dir():
        raise UserError(f"checkpoint.branch_from: {source} is neither a checkpoint nor a run folder")
    found = _newest_whole(ranks.first_says(lambda: list(by_step(source / "checkpoints").values()) or [source]), ranks)
    if changes := list(_model_changes(found, config, mixture)):
        raise UserError(f"cannot branch from {found.path}: {'; '.join(changes)}")
    if found.record.step >= config.train.steps:
        raise UserError(f"train.steps counts on from the branch, at step {found.record.step}; give more than that")
    if changes := list(_stream_changes(found, config, mixture)):
        same_lanes = found.record.stream.deals_as(stream_of(config, mixture))
        effect = "sources that the checkpoint had go on from their place" if same_lanes else "all data starts afresh"
        ranks.say(f"{'; '.join(changes)}: {effect}")
    return found


def _newest_whole(paths: list[Path], ranks: Ranks) -> Checkpoint:
    """The ranks share the reading."""
    for path in reversed(paths):
        try:
            checkpoint, fault = read_checkpoint(path), None
            for file in list(checkpoint.record.crc32)[ranks.rank :: ranks.size]:
                verify(checkpoint, file)
                ranks.watch.beat()
        except Damaged as error:
            fault = str(error)
        if not (faults := set(filter(None, ranks.gather(fault)))):
            return checkpoint
        ranks.say(f"passing over {path.name}: {'; '.join(sorted(faults))}")
    raise UserError(f"no checkpoint in {paths[0].parent} is whole; restore one, or choose another run_dir")


def _set_aside(path: Path) -> None:
    """Out of the way of the step that will be saved again, and not deleted."""
    while (aside := path.with_name(f"damaged-{path.name}")).exists():
        _set_aside(aside)
    path.rename(aside)


def _model_changes(found: Checkpoint, config: Config, mixture: Mixture) -> Iterator[str]:
    shapes = (model.model_dump(exclude={"init_from"}) for model in (found.record.model, config.model))
    yield from differences("model", *shapes)
    yield from differences("optimizer.name", found.record.optimizer, config.optimizer.name)
    then, now = tokenizer_of_checkpoint(found), mixture.tokenizer
    if not then.gives_the_ids_of(now):
        yield f"the tokenizer was {then}, and is now {now}"


def _stream_changes(found: Checkpoint, config: Config, mixture: Mixture) -> Iterator[str]:
    then, now = found.record.stream, stream_of(config, mixture)
    yield from differences("data.lanes", then.lanes, now.lanes)
    yield from differences("seed", then.seed, now.seed)
    if list(then.sources) != list(now.sources):
        yield f"the sources of data.train were {', '.join(then.sources)} and are now {', '.join(now.sources)}"
        return
    for name, source in now.sources.items():
        yield from differences(f"the share of {name}", then.sources[name].share, source.share)
        if source.fingerprint != then.sources[name].fingerprint:
            yield f"data.train, {config.data.train[name].path}, holds other tokens"


def limit_restarts(run_dir: Path, step: int, limit: int) -> None:
    """End a SLURM job that keeps being restarted without reaching a new checkpoint."""
    if "SLURM_JOB_ID" not in os.environ:
        return
    path, restarts = run_dir / ".restarts", int(os.environ.get("SLURM_RESTART_COUNT", 0))
    place = f"job {os.environ['SLURM_JOB_ID']}, step {step}"
    on_arrival = (json.loads(path.read_bytes()) if path.exists() else {}).get(place, restarts)
    if restarts - on_arrival > limit:
        raise UserError(
            f"restarted {restarts - on_arrival} times without getting past step {step} (train.max_restarts)"
        )
    replace_durably(path, json.dumps({place: on_arrival}).encode())
