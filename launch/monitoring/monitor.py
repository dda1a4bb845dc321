"""What is measured and logged after a step."""

from typing import NamedTuple

from longcarry.data.loader import samplers
from longcarry.data.loader.layout import Layout
from longcarry.data.loader.mixture import Mixture
from longcarry.data.shards.corpus import Corpus
from longcarry.data.tokenizer import Tokenizer
from longcarry.launch.engine.engine import Engine
from longcarry.launch.evaluation.report import evaluate
from longcarry.launch.evaluation.scorer import Scorer
from longcarry.launch.monitoring import throughput
from longcarry.launch.monitoring.memory_health import vitals
from longcarry.launch.monitoring.samples import continuation
from longcarry.launch.monitoring.sinks import Metrics
from longcarry.launch.trainer.state import TrainState


class Monitor(NamedTuple):
    mixture: Mixture
    held_out: dict[str, Corpus]
    tokenizer: Tokenizer
    layout: Layout
    metrics: Metrics | None  # the first rank's

    def log(
        self, engine: Engine, progress: TrainState, values: dict[str, float], seconds: float, waited: float, last: bool
    ) -> None:
        """All ranks must call it together. `last` marks the end of a stage."""
        step = progress.step
        values = (
            values | _speed(engine, step, seconds, waited, values["attended_keys"]) | self._by_source(engine, progress)
        )
        if last or step % engine.config.eval.every == 0:
            values |= self._evaluate(engine, step)
            self._sample(engine, step)
        if self.metrics:
            self.metrics.log(step, values)
            if last and engine.frozen:
                self.metrics.tell(vitals(values))

    def flush(self) -> None:
        if self.metrics:
            self.metrics.flush()

    def _evaluate(self, engine: Engine, step: int) -> dict[str, float]:
        config, ranks = engine.config, engine.ranks
        data, wanted = config.data, config.eval
        scorer = Scorer(engine.forward, engine.zero_state, config.model, ranks, self.layout, data.lanes, data.chunk)
        if not (self.held_out or wanted.recall):
            return {}
        report = evaluate(scorer, self.held_out, self.tokenizer, wanted.tokens, wanted.recall)
        if self.metrics and wanted.pictures:
            self.metrics.picture(step, "held_out", report.picture())
        return report.metrics()

    def _sample(self, engine: Engine, step: int) -> None:
        for number, prompt in enumerate(engine.config.eval.prompts):
            text = continuation(engine, self.tokenizer, prompt)
            if self.metrics:
                self.metrics.text(step, f"samples/{number}", text)

    def _by_source(self, engine: Engine, progress: TrainState) -> dict[str, float]:
        parts, cursors = self.mixture.parts, progress.cursors.values()
        values: dict[str, float] = {"dealing": samplers.VERSION}  # so that `inspect` can replay the step
        taken = engine.ranks.all_reduce_sum(
            [sum(cursor[part].taken for cursor in cursors) for part in range(len(parts))]
        )
        for (name, corpus, _), tokens in zip(parts, taken.tolist(), strict=True):
            values |= {f"data/tokens/{name}": int(tokens), f"data/epochs/{name}": tokens / corpus.manifest.tokens}
        return values


def _speed(engine: Engine, step: int, seconds: float, waited: float, attended_keys: float) -> dict[str, float]:
    """The slowest and fullest rank's figures."""
    config, ranks = engine.config, engine.ranks
    seconds, waited, memory = ranks.all_reduce_max([seconds, waited, throughput.peak_memory(ranks.device)]).tolist()
    rate = config.data.lanes * config.data.chunk * config.data.chunks_at(step) / seconds
    speed = {"tokens_per_s": rate, "data_wait_s": waited, "peak_memory_gib": memory / 2**30}
    if peak := throughput.peak_flops(config, ranks.device):
        flops = throughput.flops_per_token(config.model, engine.shapes, attended_keys, engine.frozen)
        speed["mfu"] = rate * flops / (peak * ranks.size)
    return speed
