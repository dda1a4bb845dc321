"""Train a model, or resume the run in run_dir."""

import argparse
import sys

from longcarry.configs.schema import Config
from longcarry.data.loader.layout import layout_of
from longcarry.launch.arguments import add_amend, add_config, add_local_rank, add_trust_code, read_config
from longcarry.launch.runtime.environment import prepare_environment, quieten_deepspeed
from longcarry.launch.runtime.reports import is_communication_error, report
from longcarry.launch.runtime.watchdog import Watchdog


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_amend(parser)
    add_trust_code(parser)
    add_local_rank(parser)


def run(options: argparse.Namespace) -> None:
    rank, ranks = prepare_environment()  # first, since the file of a user's memory imports torch
    config = read_config(options.config, options.overrides, options.trust_code)
    config.model.require_code_has_run()
    watchdog = Watchdog(rank, config.train.hang_minutes)
    report("started", config.train.max_restarts)
    layout_of(config, rank, ranks)  # refuse now, before the slow imports
    try:
        status = _train(config, watchdog, options.amend)
    except Exception as error:
        if is_communication_error(error):
            report("cut-off", watchdog.position())
        else:
            report("crashed", type(error).__name__)  # `cli` goes on to report a refusal, if it is one
        raise
    if status:
        sys.exit(status)


def _train(config: Config, watchdog: Watchdog, amend: bool) -> int:
    if not config.log.deepspeed:
        quieten_deepspeed()

    from longcarry.launch.engine.process_group import join
    from longcarry.launch.trainer.job import train

    with join(watchdog, config.log.deepspeed) as joined:
        status = train(config, joined, amend)
        report("ended", status)
    return status
