"""The `longcarry` command."""

import argparse
import errno
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from longcarry.configs.errors import UserError
from longcarry.launch import commands


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="longcarry", description="Pretrain language models with recurrent memory.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options, rest = parser.parse_known_args(arguments)
    if rest and ("overrides" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse takes no positional argument after an option
        options.overrides = [*options.overrides, *rest]
    try:
        options.run(options)
    except UserError as error:
        sys.exit(f"longcarry: {error}")
    except OSError as error:
        if error.filename is None and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        sys.exit(f"longcarry: {error.filename or 'cannot write'}: {error.strerror}")
    except KeyboardInterrupt:
        sys.exit(130)
