"""Time decoding on this machine's CPU, beside transformers' decoding of the original model.

python -m benchmarks.generate
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.generation import BaseStreamer

from longcarry.launch.cli import main as longcarry
from longcarry.launch.saved import open_model
from longcarry.model.decoder import Decoder
from longcarry.model.generation import Sampling, lay_out_for_decoding, stream
from longcarry.model.state import State

MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOW = 1024
LONG_PROMPT = 10_000
TOKENS = 24  # The tokens that one side decodes before the next side has its turn.
ORIGINAL = "transformers' generate, the original"


class Clock(BaseStreamer):
    """Notes the time at which `generate` hands over the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def prompt(length: int) -> Tensor:
    return torch.randint(1000, 40_000, (1, length), generator=torch.Generator().manual_seed(0))


def by_generate(model: PreTrainedModel, length: int) -> list[float]:
    """The seconds that transformers takes for each token. The first is left out, because it includes the prefill."""
    clock = Clock()
    model.generate(prompt(length), max_new_tokens=TOKENS + 1, eos_token_id=None, pad_token_id=0, streamer=clock)
    return [end - begin for begin, end in pairwise(clock.times[1:])]


@torch.inference_mode()
def by_stream(decoder: Decoder, length: int) -> Iterator[float]:
    """The seconds that `longcarry generate` takes for each token after the first, without end."""
    tokens = stream(decoder, prompt(length), State.for_decoding(decoder.config, 1), Sampling())
    next(tokens)
    while True:
        began = time.perf_counter()
        next(tokens)
        yield time.perf_counter() - began


def converted(folder: Path, *overrides: str) -> Decoder:
    longcarry(["convert", MODEL, "--out", str(folder), f"model.window={WINDOW}", "model.dsrn={}", *overrides])
    return lay_out_for_decoding(open_model(str(folder))[0])


def report(title: str, milliseconds: dict[str, float], reference: str) -> None:
    print(title)
    for name, value in milliseconds.items():
        print(f"  {name:<44}{value:6.1f} ms a token  {value / milliseconds[reference]:5.2f} ×")


def main(folder: Path) -> None:
    dsrn = converted(folder / "dsrn")
    both = converted(folder / "both", "model.moda.depth_kv_heads=3")
    original = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    export = AutoModelForCausalLM.from_pretrained(folder / "dsrn", trust_remote_code=True)
    print(f"{MODEL}, fp32, greedy, one row, {torch.get_num_threads()} threads")

    for length, turns in ((16, 3), (WINDOW - TOKENS - 1, 1)):
        seconds: dict[str, list[float]] = {}
        for _ in range(turns):
            for name, model in ((ORIGINAL, original), ("transformers' generate, export with DSRN", export)):
                seconds.setdefault(name, []).extend(by_generate(model, length))
            for name, decoder in (("longcarry generate, DSRN", dsrn), ("longcarry generate, DSRN and MoDA", both)):
                tokens = by_stream(decoder, length)
                seconds.setdefault(name, []).extend(next(tokens) for _ in range(TOKENS))
        medians = {name: 1000 * statistics.median(each) for name, each in seconds.items()}
        report(f"after a prompt of {length:,} tokens (medians)", medians, ORIGINAL)

    # The two streams take turns token by token, for long enough that each moves its window to a new KV buffer.
    streams = {f"from token {length:,}": by_stream(dsrn, length) for length in (WINDOW, LONG_PROMPT)}
    seconds = {name: [] for name in streams}
    for _ in range(WINDOW // 8 + TOKENS):
        for name, tokens in streams.items():
            seconds[name].append(next(tokens))
    means = {name: 1000 * statistics.mean(each) for name, each in seconds.items()}
    report(f"longcarry generate, DSRN, a window of {WINDOW:,} (means)", means, next(iter(streams)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
