"""One job of a run: take the folder, find where the run stands, set up, and train each stage."""

import signal
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.loader.layout import Layout, assign_lanes
from longcarry.data.tokenizer import Tokenizer
from longcarry.launch.checkpoint.divergence import Streak
from longcarry.launch.checkpoint.format import folder_name
from longcarry.launch.checkpoint.saver import Saver, keep_for_good
from longcarry.launch.checkpoint.stream import stream_of
from longcarry.launch.corpora import open_corpora, with_held_out
from longcarry.launch.engine.engine import Engine
from longcarry.launch.model_tokenizer import tokenizer_to_keep
from longcarry.launch.monitoring.monitor import Monitor
from longcarry.launch.monitoring.sinks import Metrics, supersede_after
from longcarry.launch.plan import summary
from longcarry.launch.run import run_folder
from longcarry.launch.run.decision import Verdict, judge
from longcarry.launch.run.history import write_history
from longcarry.launch.run.resume import find_checkpoint, limit_restarts, set_aside_after
from longcarry.launch.runtime.kernel_choice import choose_execution
from longcarry.launch.runtime.ranks import Ranks
from longcarry.launch.runtime.watchdog import PLANNED
from longcarry.launch.trainer.auto_batch import fit
from longcarry.launch.trainer.loop import Run
from longcarry.launch.trainer.proof import prove
from longcarry.launch.trainer.state import restore
from longcarry.model.block import Execution


def train(config: Config, ranks: Ranks, amend: bool = False) -> int:
    """Start the run in `config.run_dir`, or resume it. Returns the exit status."""
    run_dir = config.run_folder
    with ExitStack() as stack:
        _hold(run_dir, ranks, stack)
        given = config
        config = ranks.on_rank_zero(lambda: with_held_out(given))
        mixture, held_out = ranks.on_rank_zero(lambda: open_corpora(config, run_dir))
        checkpoint = find_checkpoint(config, ranks)
        verdict = ranks.on_rank_zero(partial(judge, given, mixture, checkpoint, amend))
        if verdict.history is None:
            ranks.say("\n".join(verdict.lines))
            return 0
        step = verdict.history[-1].step
        ranks.on_rank_zero(lambda: limit_restarts(run_dir, step, config.train.max_restarts))
        execution = choose_execution(config, ranks)
        tokenizer = mixture.parts[0].corpus.load_tokenizer()
        engine, layout = _engine(config, execution, ranks, frozen=step < config.train.frozen_steps)
        ranks.say(summary(config, layout, ranks.size, ranks.device.type, mixture))
        ranks.say("\n".join(verdict.lines))
        progress = restore(engine, layout, stream_of(config, mixture), checkpoint)
        non_finite = checkpoint.record.non_finite_steps if checkpoint else 0
        saver = stack.enter_context(closing(Saver(run_dir / "checkpoints", config.checkpoint, ranks)))
        metrics = None
        if ranks.is_first:
            _record_start(run_dir, verdict, tokenizer_to_keep(config.model, tokenizer, checkpoint))
            metrics = stack.enter_context(closing(Metrics(run_dir, step, config.train.steps)))
        del checkpoint  # so that its run can prune it
        stack.enter_context(ranks.watchdog.guard())
        monitor = Monitor(mixture, held_out, tokenizer, layout, metrics)
        streak = Streak(skipped=non_finite, non_finite=non_finite)
        run = Run(engine, layout, mixture, verdict.schedules, progress, streak, saver, monitor)
        stop = run.loop()
        if not stop and run.progress.step < config.train.steps:
            ranks.say("the backbone thaws")
            run = _thawed(run, execution)
            stop = run.loop()
    if run.progress.step == config.train.steps:
        ranks.say(f"finished; to see the curves: tensorboard --logdir {run_dir}")
        return 0
    cause = "as asked" if stop == PLANNED else f"on {signal.Signals(stop).name}"
    ranks.say(f"stopped {cause}, and saved step {run.progress.step}; the same command resumes")
    return 0 if stop == PLANNED else 128 + stop


def _hold(run_dir: Path, ranks: Ranks, stack: ExitStack) -> None:
    def hold() -> None:
        stack.enter_context(run_folder.hold(run_dir))

    ranks.on_rank_zero(hold)
    if not all(ranks.gather((run_dir / run_folder.LOCK).exists())):
        raise UserError(f"run_dir {run_dir} must be on a file system that every node shares")


def _record_start(run_dir: Path, verdict: Verdict, tokenizer: Tokenizer) -> None:
    """In an order that leaves a run that the same command goes on with, wherever it is cut short."""
    assert verdict.history is not None
    start = verdict.history[-1]
    checkpoints = run_dir / "checkpoints"
    if verdict.keep_because:
        keep_for_good(checkpoints / folder_name(start.step), verdict.keep_because)
    set_aside_after(checkpoints, start.step)
    run_folder.copy_own_config(run_dir)
    write_history(run_dir, verdict.history)
    supersede_after(run_dir, start.step if start.action == "resume" else 0)
    run_folder.write_config(start.config)
    run_folder.write_tokenizer(run_dir, tokenizer)


def _thawed(run: Run, execution: Execution) -> Run:
    """On a fresh engine, from the checkpoint that ended the frozen stage."""
    config = run.engine.config
    ranks = run.engine.ranks
    run.engine.close()
    run.progress.states.clear()  # or `fit` would count them beside the next stage's
    checkpoint = find_checkpoint(config, ranks)
    if checkpoint is None or checkpoint.record.step != run.progress.step:
        raise UserError(f"the checkpoint of step {run.progress.step} is not whole; run the same command again")
    engine, layout = _engine(config, execution, ranks, frozen=False)
    progress = restore(engine, layout, stream_of(config, run.mixture), checkpoint)
    return replace(run, engine=engine, layout=layout, progress=progress, monitor=run.monitor._replace(layout=layout))


def _engine(config: Config, execution: Execution, ranks: Ranks, frozen: bool) -> tuple[Engine, Layout]:
    layout = assign_lanes(config.data.lanes, config.train.first_micro_batch, ranks.rank, ranks.size)
    if config.train.micro_batch == "auto":
        with closing(Engine(config, execution, layout.rows, ranks, frozen)) as trial:
            layout = fit(trial)
    prove(config, execution, layout.rows, ranks, frozen)  # before the engine, so that it has the device's memory
    return Engine(config, execution, layout.rows, ranks, frozen), layout
