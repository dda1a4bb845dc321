"""Check a config and its data without a GPU, and show what `train` would do and take."""

import argparse

from longcarry.data.loader.layout import layout_of
from longcarry.launch.arguments import add_amend, add_config, add_trust_code, positive, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_amend(parser)
    add_trust_code(parser)
    parser.add_argument("--gpus", metavar="N", type=positive, default=1, help="in the whole job (%(default)s)")


def run(options: argparse.Namespace) -> None:
    config = read_config(options.config, options.overrides, options.trust_code)
    config.model.require_code_has_run()
    layout = layout_of(config, 0, options.gpus)

    from longcarry.launch.checking import check

    check(config, layout, options.gpus, options.amend)
