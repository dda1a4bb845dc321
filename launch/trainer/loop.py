"""A run from start to end: take chunks, carry state, step, log, save."""

import math
import time
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.batches import batches
from longcarry.data.corpus import Corpus
from longcarry.data.layout import Layout, deal
from longcarry.launch.trainer import hardware, run_folder
from longcarry.launch.trainer.checkpoints import Checkpoints, Progress
from longcarry.launch.trainer.corpora import open_corpora
from longcarry.launch.trainer.engine import Engine
from longcarry.launch.trainer.evaluation import evaluate
from longcarry.launch.trainer.kernel_choice import choose_execution
from longcarry.launch.trainer.metrics import Metrics
from longcarry.launch.trainer.ranks import Ranks
from longcarry.launch.trainer.schedule import learning_rate
from longcarry.launch.trainer.step import take_step
from longcarry.model.weights import initial_weight, part_of


def train(config: Config, ranks: Ranks) -> None:
    """Start the run in `config.run_dir`, or resume it."""
    run_dir = Path(config.run_dir).expanduser().absolute()
    layout = deal(config.data.lanes, config.train.micro_batch, ranks.rank, ranks.size)
    with run_folder.hold(run_dir, ranks):
        corpus, held_out = open_corpora(config, run_dir, ranks)
        resumed = run_folder.checkpoint_to_resume(run_dir, config, corpus, ranks)
        if resumed and resumed[1].step >= config.train.steps:
            ranks.say(f"{run_dir} has reached step {resumed[1].step}; raise train.steps, or choose another run_dir")
            return
        engine = Engine(config, choose_execution(config, ranks), layout.rows, ranks)
        ranks.say(_summary(engine, layout, corpus))
        checkpoints = Checkpoints(run_dir / "checkpoints", engine, layout, corpus)
        progress = checkpoints.load(*resumed) if resumed else _begin(engine, layout)
        ranks.say(f"resuming {run_dir} after step {progress.step}" if resumed else f"starting {run_dir}")
        with ExitStack() as stack:
            metrics = None
            if ranks.is_first:
                run_folder.write_config(run_dir, config)
                metrics = stack.enter_context(closing(Metrics(run_dir, progress.step, config.train.steps)))
            _loop(engine, layout, corpus, held_out, progress, checkpoints, metrics)
    ranks.say(f"finished; to see the curves: tensorboard --logdir {run_dir}")


def _loop(
    engine: Engine, layout: Layout, corpus: Corpus, held_out: Corpus | None,
    progress: Progress, checkpoints: Checkpoints, metrics: Metrics | None,
) -> None:  # fmt: skip
    config, steps = engine.config, engine.config.train.steps
    tokens, states, skipped = progress.tokens, progress.states, 0
    stream = batches(corpus, config.data, config.seed, layout, progress.cursors)
    for step in range(progress.step + 1, steps + 1):
        began = time.perf_counter()
        batch = next(stream)
        waited = time.perf_counter() - began
        values = take_step(engine, layout, batch, states, learning_rate(config.optimizer, step, steps))
        tokens += config.data.tokens_per_step
        values |= {"tokens": tokens} | _speed(engine, time.perf_counter() - began, waited, values["attended_keys"])

        if held_out and (step % config.eval.every == 0 or step == steps):
            values |= evaluate(engine, layout, held_out)
        if metrics:
            metrics.log(step, values)
        skipped = 0 if math.isfinite(values["grad_norm"]) else skipped + 1
        if skipped > config.train.max_skipped_steps:
            raise UserError(f"the gradient was not finite in the last {skipped} steps (train.max_skipped_steps)")
        if step % config.checkpoint.every == 0 or step == steps:
            if metrics:
                metrics.flush()
            checkpoints.save(Progress(step, tokens, batch.cursors, states))


def _begin(engine: Engine, layout: Layout) -> Progress:
    engine.begin(partial(initial_weight, engine.config.model, engine.config.seed))
    return Progress(0, 0, {}, [engine.zero_state() for _ in layout.groups])


def _speed(engine: Engine, seconds: float, waited: float, attended_keys: float) -> dict[str, float]:
    """The slowest and fullest rank's figures."""
    config, ranks = engine.config, engine.ranks
    seconds, waited, memory = ranks.largest([seconds, waited, hardware.peak_memory(ranks.device)]).tolist()
    rate = config.data.tokens_per_step / seconds
    speed = {"tokens_per_s": rate, "data_wait_s": waited, "peak_memory_gib": memory / 2**30}
    if peak := hardware.peak_flops(config, ranks.device):
        speed["mfu"] = rate * hardware.flops_per_token(config.model, engine.shapes, attended_keys) / (peak * ranks.size)
    return speed


def _summary(engine: Engine, layout: Layout, corpus: Corpus) -> str:
    data, train, ranks = engine.config.data, engine.config.train, engine.ranks
    counts = Counter({"backbone": 0, "DSRN": 0, "MoDA": 0})
    for name, shape in engine.shapes.items():
        counts[part_of(name)] += math.prod(shape)
    epochs = train.steps * data.tokens_per_step / corpus.manifest.tokens
    return (
        f"parameters: {', '.join(f'{part} {count:,}' for part, count in counts.items())}; {counts.total():,} in all\n"
        f"ranks: {ranks.size} on {ranks.device.type}, ZeRO-{train.zero}, {train.precision}; "
        f"each runs {len(layout.groups) * data.chunks_per_step} × [{layout.rows}, {data.chunk}] tokens a step\n"
        f"data: {data.tokens_per_step:,} tokens a step in {data.lanes} lanes; "
        f"{train.steps:,} steps are {epochs:.3g} epochs of {corpus.manifest.tokens:,} tokens"
    )
