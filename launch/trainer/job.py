"""One job of a run: lock the folder, find where the run stands, set up, and train each stage."""

import signal
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.loader.layout import Layout, layout_of
from longcarry.data.tokenizer import Tokenizer
from longcarry.launch.checkpoint.divergence import Streak
from longcarry.launch.checkpoint.format import Checkpoint, folder_name
from longcarry.launch.checkpoint.saver import Saver, keep_for_good
from longcarry.launch.checkpoint.stream import stream_of
from longcarry.launch.corpora import open_corpora, with_held_out
from longcarry.launch.engine.engine import Engine
from longcarry.launch.model_tokenizer import tokenizer_to_keep
from longcarry.launch.monitoring.monitor import Monitor
from longcarry.launch.monitoring.sinks import Metrics, supersede_after
from longcarry.launch.plan.summary import summary
from longcarry.launch.run import run_folder
from longcarry.launch.run.decision import Decision, decide_start
from longcarry.launch.run.history import write_history
from longcarry.launch.run.restarts import limit_restarts
from longcarry.launch.run.resume import find_checkpoint, find_checkpoint_in, set_aside_after
from longcarry.launch.run.uploader import Uploader
from longcarry.launch.runtime import device_choice
from longcarry.launch.runtime.kernel_choice import back_end_of, choose_execution, is_compiled, require_fp8
from longcarry.launch.runtime.ranks import Ranks
from longcarry.launch.runtime.watchdog import PLANNED
from longcarry.launch.trainer.auto_batch import largest_layout
from longcarry.launch.trainer.auto_layout import with_chosen_layout
from longcarry.launch.trainer.loop import Trainer
from longcarry.launch.trainer.proof import prove
from longcarry.launch.trainer.ring_check import check_ring
from longcarry.launch.trainer.stages import stages_after
from longcarry.launch.trainer.state import restore
from longcarry.model.block import Execution
from longcarry.model.injector_checks import require_no_randomness


def train(config: Config, ranks: Ranks, amend: bool = False) -> int:
    """Start the run in `config.run_dir`, or resume it. Returns the exit status."""
    with ExitStack() as resources:
        _lock_run_folder(config.run_folder, ranks, resources)
        job = Job(config, ranks, amend, resources)
        if job.decision.history is None:
            ranks.say("\n".join(job.decision.lines))
            job.uploader.start()
            job.uploader.finish(is_run_over=True)
            return 0
        stop = job.train_stages()
        job.uploader.finish(is_run_over=job.step == config.train.steps)
    if job.step == config.train.steps:
        ranks.say(f"finished; to see the curves: tensorboard --logdir {config.run_folder}")
        return 0
    cause = "as asked" if stop == PLANNED else f"on {signal.Signals(stop).name}"
    ranks.say(f"stopped {cause}, and saved step {job.step}; the same command resumes")
    return 0 if stop == PLANNED else 128 + stop


class Job:
    """All that a job keeps from one stage to the next."""

    def __init__(self, given: Config, ranks: Ranks, amend: bool, resources: ExitStack) -> None:
        """Open the data, and decide how the run goes on. `resources` closes what the job opens later."""
        self.ranks = ranks
        self.resources = resources
        self.config = with_chosen_layout(ranks.on_rank_zero(lambda: with_held_out(given)), ranks)
        self.mixture, self.held_out = ranks.on_rank_zero(lambda: open_corpora(self.config, given.run_folder))
        decide = partial(decide_start, given, self.mixture, amend=amend)
        self.checkpoint = find_checkpoint(self.config, ranks, decide)  # the one that the next stage starts from
        self.decision = ranks.on_rank_zero(lambda: decide(self.checkpoint))
        self.uploader = resources.enter_context(closing(Uploader(self.config, ranks)))
        self.step = self.checkpoint.record.step if self.checkpoint else 0
        self.gpus = ""
        self.choices: device_choice.Choices = {}

    def train_stages(self) -> int:
        """Returns the signal that stopped the run, or 0 if it reached its last step."""
        config = self.config
        ranks = self.ranks
        ranks.on_rank_zero(lambda: limit_restarts(config.run_folder, self.step, config.train.max_restarts))
        require_no_randomness(config.model, ranks.device)
        check_ring(config, ranks)
        execution = self._choose_execution()
        tokenizer = self.mixture.parts[0].corpus.load_tokenizer()
        non_finite = self.checkpoint.record.non_finite_steps if self.checkpoint else 0
        streak = Streak(skipped=non_finite, non_finite=non_finite)

        for number, stage in enumerate(stages_after(self.step, config.train)):
            engine, layout = _build_engine(config, execution, ranks, stage.frozen)
            if number == 0:
                ranks.say(summary(config, layout, ranks.size, ranks.device.type, self.mixture))
                ranks.say("\n".join(self.decision.lines))
            train_state = restore(engine, layout, stream_of(config, self.mixture), self.checkpoint)
            if number == 0:
                saver, metrics = self._open_outputs(tokenizer)
            self.checkpoint = None  # this releases its lock, so that it can be pruned

            monitor = Monitor(engine, layout, self.mixture, self.held_out, tokenizer, metrics)
            trainer = Trainer(
                engine, layout, self.mixture, self.decision.schedules, train_state, streak, saver, monitor
            )
            stop = trainer.train_until(stage.last_step)
            self.step = train_state.step
            if stop or self.step == config.train.steps:
                break

            ranks.say("the backbone thaws")
            engine.close()
            train_state.states.free()  # or they would take memory beside the next stage's
            self.checkpoint = self._checkpoint_just_saved()
        return stop

    def _choose_execution(self) -> Execution:
        config = self.config
        device = self.ranks.device
        if config.train.fp8:
            require_fp8(self.ranks)
        if device.type == "cuda" and back_end_of(config, device) == "triton":
            self.gpus = device_choice.gpus_of(self.ranks)
            self.choices = device_choice.choose(config, self.gpus, is_compiled(config, device), self.ranks)
        return choose_execution(config, self.ranks, self.choices)

    def _open_outputs(self, tokenizer: Tokenizer) -> tuple[Saver, Metrics | None]:
        """Record this start in the run folder. It comes last, so that a failed start leaves the run as it was."""
        config = self.config
        run_dir = config.run_folder
        saver = Saver(run_dir / "checkpoints", config.checkpoint, self.ranks, self.uploader)
        self.resources.callback(saver.close)
        metrics = None
        if self.ranks.is_first:
            _record_start(run_dir, self.decision, tokenizer_to_keep(config.model, tokenizer, self.checkpoint))
            if self.choices:
                device_choice.keep_for_run(run_dir, self.gpus, self.choices)
            metrics = Metrics(run_dir, self.step, config.train.steps)
            self.resources.callback(metrics.close)
        self.uploader.start()
        self.resources.enter_context(self.ranks.watchdog.guard())
        return saver, metrics

    def _checkpoint_just_saved(self) -> Checkpoint:
        checkpoint = find_checkpoint_in(self.config.run_folder, self.ranks)
        if checkpoint is None or checkpoint.record.step != self.step:
            raise UserError(f"the checkpoint of step {self.step} is not whole; run the same command again")
        return checkpoint


def _lock_run_folder(run_dir: Path, ranks: Ranks, resources: ExitStack) -> None:
    def lock() -> None:
        resources.enter_context(run_folder.hold(run_dir))

    ranks.on_rank_zero(lock)
    sees_the_lock = (run_dir / run_folder.LOCK).exists()
    if not all(ranks.gather(sees_the_lock)):
        raise UserError(f"run_dir {run_dir} must be on a file system that every node shares")


def _build_engine(config: Config, execution: Execution, ranks: Ranks, frozen: bool) -> tuple[Engine, Layout]:
    layout = layout_of(config, ranks.rank, ranks.size)
    if config.train.micro_batch == "auto":
        with closing(Engine(config, execution, layout.rows, ranks, frozen)) as trial:
            layout = largest_layout(trial)
    prove(config, execution, layout.rows, ranks, frozen)  # it goes first, so that it has all the device's memory
    return Engine(config, execution, layout.rows, ranks, frozen), layout


def _record_start(run_dir: Path, decision: Decision, tokenizer: Tokenizer) -> None:
    """The order matters: if the job is killed between any two of these writes, the same command still resumes."""
    assert decision.history is not None
    start = decision.history[-1]
    checkpoints = run_dir / "checkpoints"
    if decision.keep_because:
        keep_for_good(checkpoints / folder_name(start.step), decision.keep_because)
    set_aside_after(checkpoints, start.step)
    run_folder.copy_own_config(run_dir)
    write_history(run_dir, decision.history)
    supersede_after(run_dir, start.step if start.action == "resume" else 0)
    run_folder.write_config(start.config)
    run_folder.write_tokenizer(run_dir, tokenizer)
