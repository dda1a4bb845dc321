"""A run from start to end: take chunks, carry state, step, log, save."""

import signal
import time
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

from torch.profiler import profile

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.batches import batches
from longcarry.data.layout import Layout, deal
from longcarry.data.mixture import Mixture
from longcarry.launch.model_tokenizer import tokenizer_to_keep
from longcarry.launch.plan import summary
from longcarry.launch.saved import check_source
from longcarry.launch.trainer import run_folder
from longcarry.launch.trainer.checkpoint_format import Record, folder_name
from longcarry.launch.trainer.corpora import open_corpora
from longcarry.launch.trainer.engine import Engine
from longcarry.launch.trainer.fitting import fit
from longcarry.launch.trainer.kernel_choice import choose_execution
from longcarry.launch.trainer.metrics import Metrics
from longcarry.launch.trainer.monitor import Monitor
from longcarry.launch.trainer.progress import Progress, restore, snapshot
from longcarry.launch.trainer.proof import prove
from longcarry.launch.trainer.ranks import Ranks
from longcarry.launch.trainer.resume import checkpoint_to_resume, limit_restarts
from longcarry.launch.trainer.saver import Saver
from longcarry.launch.trainer.step import take_step
from longcarry.launch.trainer.stream import stream_of
from longcarry.launch.watch import PLANNED
from longcarry.model.block import Execution

STOP_FILE = "STOP"


def train(config: Config, ranks: Ranks) -> int:
    """Start the run in `config.run_dir`, or resume it. Returns the exit status."""
    run_dir = Path(config.run_dir).expanduser().absolute()
    with run_folder.hold(run_dir, ranks), ExitStack() as stack:
        mixture, held_out = ranks.first_says(lambda: open_corpora(config, run_dir))
        checkpoint = checkpoint_to_resume(run_dir, config, mixture, ranks)
        step = checkpoint.record.step if checkpoint else 0
        if step >= config.train.steps:
            ranks.say(f"{run_dir} has reached step {step}; raise train.steps, or choose another run_dir")
            return 0
        ranks.first_says(lambda: limit_restarts(run_dir, step, config.train.max_restarts))
        if checkpoint is None:
            ranks.first_says(lambda: check_source(config.model, mixture.tokenizer))
        execution, tokenizer = choose_execution(config, ranks), mixture.parts[0].corpus.load_tokenizer()
        engine, layout = _engine(config, execution, ranks, frozen=step < config.train.frozen_steps)
        ranks.say(summary(config, layout, ranks.size, ranks.device.type, mixture))
        ranks.say(f"resuming from {checkpoint.path}" if checkpoint else f"starting {run_dir}, which has no checkpoint")
        progress = restore(engine, layout, stream_of(config, mixture), checkpoint)
        saver, metrics = stack.enter_context(closing(Saver(run_dir / "checkpoints", config.checkpoint, ranks))), None
        if ranks.is_first:
            if changes := run_folder.changes(run_dir, config):
                ranks.say(f"changed since the last start: {'; '.join(changes)}")
            run_folder.write_config(run_dir, config)
            run_folder.write_tokenizer(run_dir, tokenizer_to_keep(config.model, tokenizer, checkpoint))
            metrics = stack.enter_context(closing(Metrics(run_dir, step, config.train.steps)))
        stack.enter_context(ranks.watch.guard())
        monitor = Monitor(mixture, held_out, tokenizer, layout, metrics)
        stop = Run(run_dir, engine, layout, mixture, progress, saver, monitor).loop()
        if not stop and progress.step < config.train.steps:
            ranks.say("the backbone thaws")
            engine.close()
            progress.states.clear()  # or `fit` would count them beside the next stage's
            checkpoint = checkpoint_to_resume(run_dir, config, mixture, ranks)
            if checkpoint is None or checkpoint.record.step != progress.step:
                raise UserError(f"the checkpoint of step {progress.step} is not whole; run the same command again")
            engine, layout = _engine(config, execution, ranks, frozen=False)
            progress = restore(engine, layout, stream_of(config, mixture), checkpoint)
            stop = Run(run_dir, engine, layout, mixture, progress, saver, monitor._replace(layout=layout)).loop()
    if progress.step == config.train.steps:
        ranks.say(f"finished; to see the curves: tensorboard --logdir {run_dir}")
        return 0
    cause = "as asked" if stop == PLANNED else f"on {signal.Signals(stop).name}"
    ranks.say(f"stopped {cause}, and saved step {progress.step}; the same command resumes")
    return 0 if stop == PLANNED else 128 + stop


def _engine(config: Config, execution: Execution, ranks: Ranks, frozen: bool) -> tuple[Engine, Layout]:
    layout = deal(config.data.lanes, config.train.first_micro_batch, ranks.rank, ranks.size)
    if config.train.micro_batch == "auto":
        with closing(Engine(config, execution, layout.rows, ranks, frozen)) as trial:
            layout = fit(trial)
    prove(config, execution, layout.rows, ranks, frozen)  # before the engine, so that it has the device's memory
    return Engine(config, execution, layout.rows, ranks, frozen), layout


@dataclass
class Run:
    folder: Path
    engine: Engine
    layout: Layout
    mixture: Mixture
    progress: Progress
    saver: Saver
    monitor: Monitor

    def loop(self) -> int:
        """To the end of the run, or of its frozen steps. Returns the signal that stopped it, or 0."""
        engine, config, progress = self.engine, self.engine.config, self.progress
        stream = batches(self.mixture, config.data, config.seed, self.layout, progress.cursors, progress.step)
        skipped, end = 0, min(config.train.frozen_steps, config.train.steps) if engine.frozen else config.train.steps
        while True:
            began = time.perf_counter()
            batch = next(stream)
            waited = time.perf_counter() - began
            with self._profiled(progress.step + 1):
                values = take_step(engine, self.layout, batch, progress)
            step, last = progress.step, progress.step == end
            self.monitor.log(engine, progress, values, time.perf_counter() - began, waited, last)

            skipped = skipped + 1 if values["skipped"] else 0
            if skipped > config.train.max_skipped_steps:
                self.saver.wait()
                raise UserError(f"the last {skipped} steps were all skipped (train.max_skipped_steps)")

            stop, overdue = map(int, engine.ranks.largest([self._stop_request(), self.saver.is_overdue()]).tolist())
            if stop or last or overdue or step % config.checkpoint.every == 0 or config.checkpoint.is_milestone(step):
                self._save()
            if stop or last:
                self.saver.wait()
                if stop or step == config.train.steps:
                    engine.ranks.first_says(lambda: (self.folder / STOP_FILE).unlink(missing_ok=True))
                return stop

    def _profiled(self, step: int) -> AbstractContextManager[object]:
        if not (self.engine.ranks.is_first and step in self.engine.config.train.profile):
            return nullcontext()
        path = self.folder / f"profile-{folder_name(step)}.json.gz"
        return profile(
            record_shapes=True,
            acc_events=True,  # or torch 2.11 warns about a schedule that there is not
            on_trace_ready=lambda trace: trace.export_chrome_trace(str(path)),
        )

    def _stop_request(self) -> int:
        ranks = self.engine.ranks
        return ranks.watch.stop or (PLANNED if ranks.is_first and (self.folder / STOP_FILE).exists() else 0)

    def _save(self) -> None:
        config, progress = self.engine.config, self.progress
        self.monitor.flush()
        record = Record(
            step=progress.step,
            optimizer=config.optimizer.name,
            updates=self.engine.updates,
            tokens=progress.tokens,
            recent_losses=progress.recent_losses,
            milestone=config.checkpoint.is_milestone(progress.step),
            branched_from=progress.branched_from,
            model=config.model,
            tokenizer=self.mixture.tokenizer,
            stream=stream_of(config, self.mixture),
        )
        self.saver.wait()
        self.saver.save(record, snapshot(self.engine, self.layout, progress))
