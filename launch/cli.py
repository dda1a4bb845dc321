"""The `longcarry` command."""

import argparse
import sys
from collections.abc import Sequence

from longcarry.configs.errors import UserError
from longcarry.launch.commands import shard, train


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="longcarry", description="Pretrain language models with recurrent memory.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in {"train": train, "shard": shard}.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except UserError as error:
        sys.exit(f"longcarry: {error}")
    except OSError as error:
        if error.filename is None:
            raise
        sys.exit(f"longcarry: {error.filename}: {error.strerror}")
    except KeyboardInterrupt:
        sys.exit(130)
