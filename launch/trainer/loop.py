"""A run from start to end: take chunks, carry state, step, log, save."""

import signal
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.batches import batches
from longcarry.data.corpus import Corpus
from longcarry.data.layout import Layout, deal
from longcarry.data.mixture import Mixture
from longcarry.launch.plan import summary
from longcarry.launch.trainer import hardware, run_folder
from longcarry.launch.trainer.checkpoint_format import Record
from longcarry.launch.trainer.corpora import open_corpora
from longcarry.launch.trainer.engine import Engine
from longcarry.launch.trainer.evaluation import evaluate
from longcarry.launch.trainer.kernel_choice import choose_execution
from longcarry.launch.trainer.metrics import Metrics
from longcarry.launch.trainer.progress import Progress, restore, snapshot
from longcarry.launch.trainer.ranks import Ranks
from longcarry.launch.trainer.resume import checkpoint_to_resume, limit_restarts, stream_of
from longcarry.launch.trainer.saver import Saver
from longcarry.launch.trainer.step import take_step
from longcarry.launch.watch import PLANNED

STOP_FILE = "STOP"


def train(config: Config, ranks: Ranks) -> int:
    """Start the run in `config.run_dir`, or resume it. Returns the exit status."""
    run_dir = Path(config.run_dir).expanduser().absolute()
    layout = deal(config.data.lanes, config.train.micro_batch, ranks.rank, ranks.size)
    with run_folder.hold(run_dir, ranks), ExitStack() as stack:
        mixture, held_out = ranks.first_says(lambda: open_corpora(config, run_dir))
        checkpoint = checkpoint_to_resume(run_dir, config, mixture, ranks)
        step = checkpoint.record.step if checkpoint else 0
        if step >= config.train.steps:
            ranks.say(f"{run_dir} has reached step {step}; raise train.steps, or choose another run_dir")
            return 0
        ranks.first_says(lambda: limit_restarts(run_dir, step, config.train.max_restarts))
        engine = Engine(config, choose_execution(config, ranks), layout.rows, ranks)
        ranks.say(summary(config, engine.shapes, ranks.size, ranks.device.type, mixture))
        ranks.say(f"resuming from {checkpoint.path}" if checkpoint else f"starting {run_dir}, which has no checkpoint")
        progress = restore(engine, layout, stream_of(config, mixture), checkpoint)
        saver, metrics = stack.enter_context(closing(Saver(run_dir / "checkpoints", config.checkpoint, ranks))), None
        if ranks.is_first:
            if changes := run_folder.changes(run_dir, config):
                ranks.say(f"changed since the last start: {'; '.join(changes)}")
            run_folder.write_config(run_dir, config)
            metrics = stack.enter_context(closing(Metrics(run_dir, step, config.train.steps)))
        stack.enter_context(ranks.watch.guard())
        stop = Run(run_dir, engine, layout, mixture, held_out, progress, saver, metrics).loop()
    if progress.step == config.train.steps:
        ranks.say(f"finished; to see the curves: tensorboard --logdir {run_dir}")
        return 0
    cause = "as asked" if stop == PLANNED else f"on {signal.Signals(stop).name}"
    ranks.say(f"stopped {cause}, and saved step {progress.step}; the same command resumes")
    return 0 if stop == PLANNED else 128 + stop


@dataclass
class Run:
    folder: Path
    engine: Engine
    layout: Layout
    mixture: Mixture
    held_out: dict[str, Corpus]
    progress: Progress
    saver: Saver
    metrics: Metrics | None

    def loop(self) -> int:
        """Returns the signal that stopped it, or 0."""
        engine, config, progress = self.engine, self.engine.config, self.progress
        stream = batches(self.mixture, config.data, config.seed, self.layout, progress.cursors, progress.step)
        skipped = 0
        while True:
            began = time.perf_counter()
            batch = next(stream)
            waited = time.perf_counter() - began
            values = take_step(engine, self.layout, batch, progress)
            values |= self._speed(time.perf_counter() - began, waited, values["attended_keys"]) | self._by_source()

            step, last = progress.step, progress.step == config.train.steps
            if self.held_out and (step % config.eval.every == 0 or last):
                values |= self._held_out_losses()
            if self.metrics:
                self.metrics.log(step, values)
            skipped = skipped + 1 if values["skipped"] else 0
            if skipped > config.train.max_skipped_steps:
                self.saver.wait()
                raise UserError(f"the last {skipped} steps were all skipped (train.max_skipped_steps)")

            stop, overdue = map(int, engine.ranks.largest([self._stop_request(), self.saver.is_overdue()]).tolist())
            if stop or last or overdue or step % config.checkpoint.every == 0 or config.checkpoint.is_milestone(step):
                self._save()
            if stop or last:
                self.saver.wait()
                engine.ranks.first_says(lambda: (self.folder / STOP_FILE).unlink(missing_ok=True))
                return stop

    def _stop_request(self) -> int:
        ranks = self.engine.ranks
        return ranks.watch.stop or (PLANNED if ranks.is_first and (self.folder / STOP_FILE).exists() else 0)

    def _save(self) -> None:
        config, progress = self.engine.config, self.progress
        if self.metrics:
            self.metrics.flush()
        record = Record(
            step=progress.step,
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

    def _held_out_losses(self) -> dict[str, float]:
        by_set = {name: evaluate(self.engine, self.layout, corpus) for name, corpus in self.held_out.items()}
        tokens = sum(one["val_tokens"] for one in by_set.values())
        loss = sum(one["val_loss"] * one["val_tokens"] for one in by_set.values()) / tokens
        each = {f"val/loss/{name}": one["val_loss"] for name, one in by_set.items() if len(by_set) > 1}
        return {"val_loss": loss, "val_tokens": tokens} | each

    def _by_source(self) -> dict[str, float]:
        parts, cursors = self.mixture.parts, self.progress.cursors.values()
        values: dict[str, float] = {}
        taken = self.engine.ranks.total([sum(cursor[part].taken for cursor in cursors) for part in range(len(parts))])
        for (name, corpus, _), tokens in zip(parts, taken.tolist(), strict=True):
            values |= {f"data/tokens/{name}": int(tokens), f"data/epochs/{name}": tokens / corpus.manifest.tokens}
        return values

    def _speed(self, seconds: float, waited: float, attended_keys: float) -> dict[str, float]:
        """The slowest and fullest rank's figures."""
        config, ranks = self.engine.config, self.engine.ranks
        seconds, waited, memory = ranks.largest([seconds, waited, hardware.peak_memory(ranks.device)]).tolist()
        rate = config.data.lanes * config.data.chunk * config.data.chunks_at(self.progress.step) / seconds
        speed = {"tokens_per_s": rate, "data_wait_s": waited, "peak_memory_gib": memory / 2**30}
        if peak := hardware.peak_flops(config, ranks.device):
            flops = hardware.flops_per_token(config.model, self.engine.shapes, attended_keys)
            speed["mfu"] = rate * flops / (peak * ranks.size)
        return speed
