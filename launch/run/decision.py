"""Decide whether a config starts, resumes or branches a run. Nothing is written, so `check` can ask as `train` does."""

import zlib
from pathlib import Path
from typing import Literal, NamedTuple

from longcarry.configs.errors import UserError
from longcarry.configs.load import METRICS, RUN_CONFIG, is_run_config, load_config
from longcarry.configs.pretrained import read_pretrained
from longcarry.configs.schema import Config, ModelConfig
from longcarry.data.loader.mixture import Mixture
from longcarry.data.tokenizer import TokenizerRecord
from longcarry.launch.checkpoint.divergence import diverged
from longcarry.launch.checkpoint.format import Checkpoint
from longcarry.launch.checkpoint.stream import stream_of
from longcarry.launch.optim.schedule import Schedules, schedules_of
from longcarry.launch.run.changes import Changes, checkpoint_conflicts, config_changes, stream_changes
from longcarry.launch.run.history import Start, read_history
from longcarry.launch.run.run_folder import require_nothing_in_the_way, resolved
from longcarry.launch.run.run_url import history_at
from longcarry.launch.saved import check_source
from longcarry.model.weights import first_weights, shapes_of


class Decision(NamedTuple):
    lines: list[str]  # what to tell the user
    history: list[Start] | None  # the run's starts, including this one; None if there is nothing to do
    schedules: Schedules
    keep_because: str | None = None  # the reason, if any, never to delete the checkpoint that training starts from


def decide_start(config: Config, mixture: Mixture, checkpoint: Checkpoint | None, amend: bool) -> Decision:
    """`checkpoint` is the one that training would start from. A config that is refused raises a `UserError`."""
    config = resolved(config)
    run_dir = Path(config.run_dir)
    history = read_history(run_dir)
    own = checkpoint if checkpoint and checkpoint.belongs_to(run_dir) else None
    if not history and (own is None or own.url):  # the folder is new, or was lost
        require_nothing_in_the_way(run_dir)
        history = history_at(config.checkpoint.url)
    changes = _changes(config, mixture, history, own)
    # A start that failed before its first step has left nothing to protect.
    if own or _has_logged_a_step(run_dir):
        _require_the_same_experiment(config, changes, amend, own)
    else:
        changes = Changes([*changes.fixed, *changes.amendable, *changes.free], [], [])
    start = Start(
        action=_action(checkpoint, run_dir),
        step=checkpoint.record.step if checkpoint else 0,
        amended=changes.amendable,
        changed=changes.free,
        config=config,
        stream=stream_of(config, mixture),
        source_crc32=history[-1].source_crc32 if history and own else None,
    )
    if own:
        return _resume(own, start, history)
    if checkpoint:
        return _branch(checkpoint, start, history, mixture)
    check_source(config.model, mixture.tokenizer)
    start.source_crc32 = _initial_weights_crc32(config.model)
    lines = [f"starting {run_dir}, which has no checkpoint", *_lines_on_changes(start)]
    return Decision(lines, [*history, start], schedules_of(config))


def _action(checkpoint: Checkpoint | None, run_dir: Path) -> Literal["start", "resume", "branch"]:
    if checkpoint is None:
        return "start"
    return "resume" if checkpoint.belongs_to(run_dir) else "branch"


def _resume(checkpoint: Checkpoint, start: Start, history: list[Start]) -> Decision:
    config = start.config
    if start.step >= config.train.steps:
        if checkpoint.record.non_finite_steps:
            raise diverged(checkpoint.path.parent, start.step, checkpoint.record.non_finite_steps)
        if start.amended:
            raise UserError(f"{config.run_dir} has reached step {start.step}; to amend it, raise train.steps too")
        line = f"nothing to do: {config.run_dir} has reached step {start.step}; raise train.steps to go on"
        return Decision([line], None, {})
    schedules, lines_on_rates = _schedules(checkpoint, config)
    lines = [f"resuming from {checkpoint.place}", *_lines_on_changes(start), *_line_on_data(checkpoint, start)]
    return Decision([*lines, *lines_on_rates], [*history, start], schedules, _reason_to_keep(checkpoint, start))


def _reason_to_keep(checkpoint: Checkpoint, start: Start) -> str | None:
    until_here = _schedules_until(checkpoint)
    if not until_here:
        return "Nothing shows whether the run had finished here."
    if until_here["memory"].steps == start.step:
        return "The run finished here, and was then extended."
    if start.amended:
        return "The run was amended from here on."
    return None


def require_can_branch(checkpoint: Checkpoint, config: Config, tokenizer: TokenizerRecord) -> None:
    step = checkpoint.record.step
    if conflicts := list(checkpoint_conflicts(checkpoint, config, tokenizer)):
        raise UserError(f"cannot branch from {checkpoint.place}: {'; '.join(conflicts)}")
    if step >= config.train.steps:
        raise UserError(f"train.steps counts on from the branch, at step {step}; give more than that")


def _branch(checkpoint: Checkpoint, start: Start, history: list[Start], mixture: Mixture) -> Decision:
    config = start.config
    require_can_branch(checkpoint, config, mixture.tokenizer)
    schedules, lines_on_rates = _schedules(checkpoint, config)
    lines = [f"branching from {checkpoint.place}", *_lines_on_changes(start), *_line_on_data(checkpoint, start)]
    return Decision([*lines, *lines_on_rates], [*history, start], schedules)


def _changes(config: Config, mixture: Mixture, history: list[Start], own: Checkpoint | None) -> Changes:
    """What has changed since the last start. The run's own checkpoint is compared too, as the history may be lost."""
    last = history[-1] if history else None
    free, amendable, fixed = config_changes(last.config, config) if last else Changes([], [], [])
    if last and _has_other_initial_weights(last, config.model):
        fixed.append(f"the run did not start from the weights that model.init_from={config.model.init_from} gives")
    stream = last.stream if last else None
    if own and not stream:
        stream = own.record.stream
    if stream:
        amendable += stream_changes(stream, stream_of(config, mixture), config)
    if own:
        fixed += checkpoint_conflicts(own, config, mixture.tokenizer)
    if own and not last and config.checkpoint.branch_from not in (None, own.record.branched_from):
        fixed.append(f"the run did not branch from {config.checkpoint.branch_from}")
    return Changes(free, list(dict.fromkeys(amendable)), list(dict.fromkeys(fixed)))


def _require_the_same_experiment(config: Config, changes: Changes, amend: bool, own: Checkpoint | None) -> None:
    if not changes.fixed and (amend or not changes.amendable):
        return
    run_dir = config.run_folder
    holder = config.checkpoint.url if own and own.url else run_dir
    lines = [f"{holder} holds another experiment:"]
    lines += [f"  {change}" for change in (*changes.fixed, *changes.amendable)]
    places = "a run_dir and a checkpoint.url" if config.checkpoint.url else "a run_dir"
    lines.append(f"To start a new run, give it {places} of its own")
    if is_run_config(run_dir / RUN_CONFIG):
        lines.append(f"To go on as before, {_advice_on_undoing(config)}")
    if own and not changes.fixed:
        lines.append(f"To go on with the change in a new run, give that run_dir and checkpoint.branch_from={holder}")
    if not changes.fixed:
        lines.append("To change this run from its last checkpoint on, add --amend")
    elif amend:
        lines.append("--amend cannot change a run's model, tokenizer, optimizer or starting weights")
    raise UserError("\n".join(lines))


def _advice_on_undoing(config: Config) -> str:
    """Training the run's stored config undoes the change, unless the change was made to it or to files it names."""
    path = config.run_folder / RUN_CONFIG
    try:
        stored = load_config(str(path))
    except UserError:
        return "undo the change"
    changes = config_changes(stored, config)
    has_other_paths = stored.data.train != config.data.train or stored.model.init_from != config.model.init_from
    if changes.fixed or changes.amendable or has_other_paths:
        return f"train {path} --trust-code" if stored.model.memories else f"train {path}"
    advice = f"undo the change to {path}, or to the files that it names"
    if config.model.init_from:
        return f"{advice}. With model.init_from moved away, a checkpoint resumes without it"
    return advice


def _has_logged_a_step(run_dir: Path) -> bool:
    return (run_dir / METRICS).exists() and (run_dir / METRICS).stat().st_size > 0


def _has_other_initial_weights(last: Start, model: ModelConfig) -> bool:
    """Compare the weights themselves, since their folder may have been moved or rewritten.

    Under an unchanged name, a folder that is gone or a model on the hub is taken to be the same.
    """
    is_same_name = model.init_from == last.config.model.init_from
    if last.source_crc32 is None or model.init_from is None:
        return not is_same_name
    if is_same_name and not Path(model.init_from).is_dir():
        return False
    return _initial_weights_crc32(model) != last.source_crc32


def _initial_weights_crc32(model: ModelConfig) -> int | None:
    """A checksum of the values in `model.init_from`, which does not depend on how they are split into files."""
    if model.init_from is None:
        return None
    own_keys = {"init_from": model.init_from, "tie_word_embeddings": model.tie_word_embeddings}
    as_stored = read_pretrained(model.init_from).model.model_copy(update=own_keys)
    weight_of = first_weights(as_stored, seed=0)
    crc32 = 0
    for name, shape in sorted(shapes_of(as_stored).items()):
        crc32 = zlib.crc32(weight_of(name, shape).numpy().data, crc32)
    return crc32


def _schedules(checkpoint: Checkpoint, config: Config) -> tuple[Schedules, list[str]]:
    """The schedules from the checkpoint on, and a line for the user on each one that has changed."""
    schedules = schedules_of(config)
    step = checkpoint.record.step
    lines = []
    for group, before in _schedules_until(checkpoint).items():
        schedule = schedules[group].following(before, step)
        schedules[group] = schedule
        stands_at_zero = schedule.anchor is not None and schedule.anchor.rate == 0
        if stands_at_zero and schedule.peak > 0 and schedule.rate(step + 1) == 0:
            raise UserError(
                f"the rate has come down to 0 at step {step}, so nothing more would be learned. Ask for a new one: "
                f"another optimizer.lr, or optimizer.warmup_steps above {step} to rise to the peak again"
            )
        if schedule != before:
            lines.append(
                f"rate of the {group}: {before.rate(step):.3g} at step {step}, then {schedule.rate(step + 1):.3g}, "
                f"and {schedule.rate(config.train.steps):.3g} at step {config.train.steps}"
            )
    if schedules["backbone"] == schedules["memory"]:
        lines = [line.replace(" of the backbone", "") for line in lines[:1]]
    return schedules, lines


def _schedules_until(checkpoint: Checkpoint) -> Schedules:
    """The schedules that led up to a checkpoint. Version 1 did not save them, so they come from its run's config."""
    if checkpoint.record.schedules:
        return checkpoint.record.schedules
    history = read_history(checkpoint.path.resolve().parent.parent)
    if history and history[0].action == "found" and checkpoint.record.step <= history[0].config.train.steps:
        return schedules_of(history[0].config)
    return {}


def _lines_on_changes(start: Start) -> list[str]:
    by_kind = {"amended": start.amended, "changed since the last start": start.changed}
    return [f"{kind}: {'; '.join(changes)}" for kind, changes in by_kind.items() if changes]


def _line_on_data(checkpoint: Checkpoint, start: Start) -> list[str]:
    assert start.stream is not None
    then = checkpoint.record.stream
    changes = list(stream_changes(then, start.stream, start.config))
    if not changes:
        return []
    if then.has_same_lanes_and_seed(start.stream):
        return [f"{'; '.join(changes)}: sources that the checkpoint had go on from their place"]
    return [f"{'; '.join(changes)}: all data starts afresh"]
