"""Test each node of a job: its software, kernels, speed, network and run folder."""

import argparse
import sys
from pathlib import Path

from longcarry.configs.data import BUILT_IN_CORPUS
from longcarry.launch.arguments import add_config, add_local_rank, read_config
from longcarry.launch.runtime.environment import prepare_environment, quieten_deepspeed
from longcarry.launch.runtime.watchdog import Watchdog

RECIPE = "qwen2-0.5b-dsrn-moda"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser, default=RECIPE)
    add_local_rank(parser)


def run(options: argparse.Namespace) -> None:
    if "=" in options.config and not Path(options.config).exists():  # an override, with no CONFIG before it
        options.overrides.insert(0, options.config)
        options.config = RECIPE
    rank, _ = prepare_environment()  # first, since the file of a user's memory imports torch
    # No data is read, so a recipe needs none.
    config = read_config(options.config, [f"data.train={BUILT_IN_CORPUS}", *options.overrides])
    watchdog = Watchdog(rank, config.train.hang_minutes)
    quieten_deepspeed()

    from longcarry.launch.diagnosis.examine import examine
    from longcarry.launch.diagnosis.table import rows_of, show
    from longcarry.launch.engine.process_group import join

    with join(watchdog) as ranks:
        rows = rows_of(ranks.gather(examine(config, ranks)))
        ranks.say(show(rows))
    if any(row.is_fault for row in rows):
        sys.exit(1)
