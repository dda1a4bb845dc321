"""The lines that `train` and `check` print about the model, the layout and the data."""

from longcarry.configs.schema import Config, TrainConfig
from longcarry.data.loader.layout import Layout
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.repeats import repeats, tokens_by_lane
from longcarry.model.weights import parameters_by_part


def summary(config: Config, layout: Layout, ranks: int, device: str, mixture: Mixture | None) -> str:
    """Without a `mixture`, it says nothing of the sources."""
    return "\n".join([parameters_line(config), _ranks_line(config, layout, ranks, device), data_lines(config, mixture)])


def parameters_line(config: Config) -> str:
    counts = parameters_by_part(config.model)
    parts = ", ".join(f"{part} {count:,}" for part, count in counts.items())
    return f"parameters: {parts}; {counts.total():,} in all"


def _ranks_line(config: Config, layout: Layout, ranks: int, device: str) -> str:
    passes = len(layout.groups) * layout.split.rounds(config.data.chunks_per_step)
    return (
        f"ranks: {ranks} on {device}, {layout_name(config.train, layout)}, {config.train.precision}; "
        f"each runs {passes} passes of [{layout.rows}, {layout.split.length(config.data.chunk)}] tokens a step"
    )


def layout_name(train: TrainConfig, layout: Layout) -> str:
    """The ZeRO stage, and the other keys of the layout that are in effect."""
    words = [f"ZeRO-{train.zero_stage}"]
    if train.zero_stage == 3 and (train.hpz or 1) > 1:
        words.append(f"hpz={train.hpz}")
    if train.zero_stage == 3 and train.keep_weights:
        words.append("keep_weights")
    if train.offload_state:
        words.append("offload_state")
    if layout.split.ranks > 1:
        words.append(f"context_parallel={layout.split.ranks}")
    return ", ".join(words)


def data_lines(config: Config, mixture: Mixture | None) -> str:
    data = config.data
    steps = config.train.steps
    tokens = data.tokens_through(steps)
    text = f"data: {data.tokens_per_step:,} tokens a step in {data.lanes} lanes; {steps:,} steps are {tokens:,} tokens"
    if mixture is None:
        return text
    taken = tokens_by_lane(mixture, data.lanes, tokens // data.lanes).sum(1)
    repeated = repeats(mixture, data.lanes, config.seed, tokens // data.lanes)
    for (name, corpus, _), its_tokens, its_repeats in zip(mixture.parts, taken, repeated, strict=True):
        text += (
            f"\n  {name}: {its_tokens / tokens:.0%} of them, {its_tokens / corpus.tokens:.3g} epochs of "
            f"{corpus.tokens:,} tokens, so {its_repeats:.0%} are repeats"
        )
    return text
