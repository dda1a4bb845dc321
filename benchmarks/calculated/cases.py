"""What can be priced."""

from typing import NamedTuple


class Case(NamedTuple):
    work: str  # the function under benchmarks/calculated/ that prices it
    recipe: str
    keys: tuple[str, ...] = ()
    ranks: int = 1
    rival: str = ""  # the case that it is compared with

    @property
    def is_ours(self) -> bool:
        return self.work.startswith("ours:")


DSRN = "qwen2-0.5b-dsrn"
MODA = "qwen2-0.5b-dsrn-moda"
FP8 = ("train.fp8=true",)

# All are compared with the rival in bf16, as the targets are.
CASES = {
    "dsrn": Case("ours:training", DSRN, rival="dsrn-rival"),
    "dsrn-fp8": Case("ours:training", DSRN, FP8, rival="dsrn-rival"),
    "dsrn-rival": Case("rival:training", DSRN),
    "dsrn-rival-fp8": Case("rival:training", DSRN, FP8, rival="dsrn-rival"),
    "moda": Case("ours:training", MODA, rival="moda-rival"),
    "moda-fp8": Case("ours:training", MODA, FP8, rival="moda-rival"),
    "moda-rival": Case("rival:training", MODA),
    "moda-rival-fp8": Case("rival:training", MODA, FP8, rival="moda-rival"),
    "wyrm": Case("ours:training", "wyrm", rival="wyrm-rival"),
    "wyrm-rival": Case("rival:training", "wyrm"),
    "staged-frozen": Case("ours:frozen_training", "qwen2-0.5b-staged"),
    "staged-thawed": Case("ours:training", "qwen2-0.5b-staged"),
    "long": Case("ours:training", "qwen2-0.5b-dsrn-long"),
    "7b": Case("ours:training", "qwen2-7b-dsrn", ("train.zero=3",), ranks=8),
    "smollm2-frozen": Case("ours:frozen_training", "smollm2-135m-staged"),
    "smollm2-thawed": Case("ours:training", "smollm2-135m-staged"),
    "small": Case("ours:training", "small"),
    "tiny": Case("ours:training", "tiny"),
    "recall": Case("ours:training", "recall"),
    "eval": Case("ours:evaluation", MODA, ("train.micro_batch=8", "data.chunk=1024")),  # eval's own defaults
    "decode": Case("ours:decoding", MODA),
}
