"""What is measured and logged after a step. To add a metric, add it to the values in `Monitor.log`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from longcarry.data.loader import samplers
from longcarry.data.loader.lanes import Cursor
from longcarry.data.loader.layout import Layout
from longcarry.data.loader.mixture import Mixture
from longcarry.data.shards.corpus import Corpus
from longcarry.data.tokenizer import Tokenizer
from longcarry.launch.engine.engine import Engine
from longcarry.launch.evaluation.report import evaluate
from longcarry.launch.evaluation.scorer import Scorer
from longcarry.launch.monitoring import throughput
from longcarry.launch.monitoring.memory_health import memory_health
from longcarry.launch.monitoring.samples import continuation
from longcarry.launch.monitoring.sinks import Metrics
from longcarry.launch.monitoring.stragglers import Stragglers
from longcarry.launch.runtime.allocator import peak_memory
from longcarry.launch.runtime.environment import node_name
from longcarry.model.flops import flops_per_token


class Timing(NamedTuple):
    """One rank's seconds."""

    step: float  # including the wait for data
    data_wait: float
    passes: float


@dataclass
class Monitor:
    """All ranks must build it together."""

    engine: Engine
    layout: Layout
    mixture: Mixture
    held_out: dict[str, Corpus]
    tokenizer: Tokenizer
    metrics: Metrics | None  # only the first rank has them

    def __post_init__(self) -> None:
        self._stragglers = Stragglers(self.engine.ranks.gather(node_name()))

    def log(
        self, step: int, cursors: Mapping[int, Cursor], values: dict[str, float], timing: Timing, is_last: bool
    ) -> None:
        """Log a step's `values` with the monitor's own. All ranks must call it together. `is_last` ends a stage."""
        values = values | self._speed(step, timing, values["attended_keys"])
        values |= self._tokens_by_source(cursors)
        if is_last or step % self.engine.config.eval.every == 0:
            values |= self._evaluate(step)
            self._write_samples(step)
        if self.metrics:
            self.metrics.log(step, values)
            if is_last and self.engine.frozen:
                self.metrics.tell(memory_health(self.engine.config.model, values))

    def flush(self) -> None:
        if self.metrics:
            self.metrics.flush()

    def _speed(self, step: int, timing: Timing, attended_keys: float) -> dict[str, float]:
        """The time of the slowest rank, and the memory of the fullest."""
        engine = self.engine
        config = engine.config
        ranks = engine.ranks
        own_work = [0.0] * ranks.size  # each rank fills only its own place, so the maximum gathers them
        own_work[ranks.rank] = timing.data_wait + timing.passes
        own = [timing.step, timing.data_wait, peak_memory(ranks.device), *own_work]
        seconds, data_wait, memory, *work = ranks.all_reduce_max(own).tolist()
        rate = config.data.lanes * config.data.chunk * config.data.chunks_at(step) / seconds
        speed = {"tokens_per_s": rate, "data_wait_s": data_wait, "peak_memory_gib": memory / 2**30}
        if peak := throughput.peak_flops(config, ranks.device):
            flops = flops_per_token(config.model, engine.shapes, attended_keys, engine.frozen)
            speed["mfu"] = rate * flops / (peak * ranks.size)
        return speed | self._watch_for_stragglers(step, work, seconds)

    def _watch_for_stragglers(self, step: int, work: list[float], seconds: float) -> dict[str, float]:
        if not self.metrics or len(work) == 1:
            return {}
        if lines := self._stragglers.watch(work, seconds):
            self.metrics.tell(lines)
            self.metrics.text(step, "slow_ranks", "\n".join(lines))
        return self._stragglers.metrics()

    def _tokens_by_source(self, cursors: Mapping[int, Cursor]) -> dict[str, float]:
        parts = self.mixture.parts
        own = [0.0] * len(parts)
        for lane in chain.from_iterable(self.layout.unshared().groups):
            for index, place in enumerate(cursors[lane]):
                own[index] += place.taken
        taken = self.engine.ranks.all_reduce_sum(own).tolist()
        values: dict[str, float] = {"dealing": samplers.VERSION}  # `inspect` needs it to replay the step
        for (name, corpus, _), tokens in zip(parts, taken, strict=True):
            values[f"data/tokens/{name}"] = int(tokens)
            values[f"data/epochs/{name}"] = tokens / corpus.manifest.tokens
        return values

    def _evaluate(self, step: int) -> dict[str, float]:
        engine = self.engine
        config = engine.config
        if not (self.held_out or config.eval.recall):
            return {}
        data = config.data
        layout = self.layout.unshared()
        scorer = Scorer(
            engine.forward_alone, engine.zero_state, config.model, engine.ranks, layout, data.lanes, data.chunk
        )
        report = evaluate(scorer, self.held_out, self.tokenizer, config.eval.tokens, config.eval.recall)
        if self.metrics and config.eval.pictures:
            self.metrics.picture(step, "held_out", report.picture())
        return report.metrics()

    def _write_samples(self, step: int) -> None:
        for number, prompt in enumerate(self.engine.config.eval.prompts):
            text = continuation(self.engine, self.tokenizer, prompt)
            if self.metrics:
                self.metrics.text(step, f"samples/{number}", text)
