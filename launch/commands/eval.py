"""Measure a model on held-out documents of any length, and probe its recall."""

import argparse

from longcarry.data.loader.layout import assign_lanes
from longcarry.launch.arguments import add_trust_code, local_path, positive
from longcarry.launch.runtime.environment import prepare_environment, quieten_deepspeed
from longcarry.launch.runtime.watchdog import Watchdog

HANG_MINUTES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run, a checkpoint, an export, or a trained model's folder or hub name")
    add("--data", metavar="DATA", required=True, help="shards, made with the model's tokenizer")
    add("--tokenizer", metavar="NAME", help="that of another tool's shards, or of a model that has no tokenizer.json")
    add("--out", metavar="DIR", type=local_path, help="for eval.json and eval.png (a new folder under evals/)")
    add("--tokens", metavar="N", type=positive, help="stop after about this many (all)")
    add("--recall", metavar="N", type=positive, nargs="*", help="distances (without --tokens: 1/2, 2 and 8 windows)")
    add("--lanes", metavar="N", type=positive, default=64, help="at least one a rank (%(default)s)")
    add("--chunk", metavar="N", type=positive, default=1024, help="tokens of a lane in one pass (%(default)s)")
    add("--micro-batch", metavar="N", type=positive, default=8, help="lanes in one pass (%(default)s)")
    add("--precision", choices=("bf16", "fp32"), help="(bf16 on a GPU, fp32 on a CPU)")
    add_trust_code(parser)


def run(options: argparse.Namespace) -> None:
    rank, ranks = prepare_environment()
    watchdog = Watchdog(rank, HANG_MINUTES)
    layout = assign_lanes(options.lanes, options.micro_batch, rank, ranks)
    quieten_deepspeed()

    from longcarry.launch.engine.process_group import join
    from longcarry.launch.evaluation.standalone import evaluate_saved

    with join(watchdog) as joined:
        evaluate_saved(options, layout, joined)
