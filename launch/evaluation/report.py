"""One evaluation's results, as figures, a table and a picture."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from longcarry.data.prepare.recall import KEYS, Recall
from longcarry.data.shards.corpus import Corpus
from longcarry.data.tokenizer import Tokenizer
from longcarry.data.tokenizer.sizes import token_bytes
from longcarry.launch.evaluation.held_out import Sums, measure
from longcarry.launch.evaluation.recall import probe
from longcarry.launch.evaluation.scorer import Scorer

HEADLINE = """{tokens:,} tokens: loss {loss:.4f}, perplexity {perplexity:.2f}, {bits_per_byte:.4f} bits a byte
memory gain: {memory_gain:+.4f} nats a token, lost if the recurrent states are cleared once a window
{share_past_window:.0%} of the tokens read lie past their document's first window; only those can gain
"""
POSITION_ROW = "{from:>9,} to {to:>9,}{tokens:>15,}{loss:>9.4f}{cleared_loss:>9.4f}"


class Report(NamedTuple):
    sets: dict[str, Sums]
    recall: list[dict[str, float]]

    @property
    def together(self) -> Sums:
        return Sums(*np.sum(list(self.sets.values()), 0))

    def metrics(self) -> dict[str, float]:
        values = {f"val_{name}": value for name, value in self.together.figures().items()} if self.sets else {}
        if len(self.sets) > 1:
            values |= {f"val/loss/{name}": sums.figures()["loss"] for name, sums in self.sets.items()}
        return values | {f"val/recall/{point['distance']}": point["accuracy"] for point in self.recall}

    def record(self) -> dict[str, Any]:
        return self.together.figures() | {"by_position": self.together.by_position(), "recall": self.recall}

    def table(self) -> str:
        lines = [
            HEADLINE.format_map(self.together.figures()),
            f"{'position':>22}{'tokens':>15}{'loss':>9}{'cleared':>9}",
        ]
        lines += map(POSITION_ROW.format_map, self.together.by_position())
        return "\n".join(lines)

    def recall_table(self) -> str:
        rows = map("{distance:>22,}{accuracy:>15.0%}{loss:>9.4f}".format_map, self.recall)
        return "\n".join([f"{'key at distance':>22}{'recalled':>15}{'loss':>9}", *rows])

    def picture(self) -> Any:
        from matplotlib.figure import Figure

        plots = []
        if self.sets:
            plots.append(self._plot_loss)
        if self.recall:
            plots.append(self._plot_recall)
        figure = Figure((5 * len(plots), 3.5), layout="constrained")
        panels = figure.subplots(1, len(plots), squeeze=False)[0]
        for plot, panel in zip(plots, panels, strict=True):
            plot(panel)
            panel.set_xscale("log", base=2)
            panel.legend()
        return figure

    def _plot_loss(self, panel: Any) -> None:
        points = self.together.by_position()
        positions = [point["to"] + 1 for point in points]
        panel.plot(positions, [point["cleared_loss"] for point in points], ".--", label="cleared once a window")
        panel.plot(positions, [point["loss"] for point in points], ".-", label="with memory")
        panel.set(xlabel="position in the document, up to", ylabel="loss, nats a token")

    def _plot_recall(self, panel: Any) -> None:
        distances = [point["distance"] for point in self.recall]
        panel.plot(distances, [point["accuracy"] for point in self.recall], ".-")
        panel.axhline(1 / len(KEYS), color="grey", linestyle=":", label="chance")
        panel.set(xlabel="tokens since the key", ylabel="share recalled", ylim=(-0.03, 1.03))


def evaluate(
    scorer: Scorer, sets: Mapping[str, Corpus], tokenizer: Tokenizer, limit: int | None, distances: Sequence[int]
) -> Report:
    """All ranks must call it together."""
    sizes = token_bytes(tokenizer)
    measured = {name: measure(scorer, corpus, sizes, limit) for name, corpus in sets.items()}
    return Report(measured, [probe(scorer, Recall(tokenizer), distance) for distance in sorted(set(distances))])
