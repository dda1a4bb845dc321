"""Train a model, or resume the run in run_dir."""

import argparse
import logging
import warnings

from longcarry.configs.load import load_config, recipe_names
from longcarry.data.layout import deal
from longcarry.launch.environment import prepare_environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a recipe: {', '.join(recipe_names())}")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=100")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # deepspeed passes it, and sets LOCAL_RANK too


def run(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.overrides)
    rank, ranks = prepare_environment()
    deal(config.data.lanes, config.train.micro_batch, rank, ranks)  # refuse now, before the slow imports

    if not config.log.deepspeed:
        logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # it talks on import
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # of DeepSpeed's own calls

    from longcarry.launch.trainer.loop import train
    from longcarry.launch.trainer.ranks import join

    with join(config.log.deepspeed) as joined:
        train(config, joined)
