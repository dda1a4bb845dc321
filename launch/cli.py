"""The `longcarry` command."""

import argparse
import atexit
import errno
import importlib
import io
import os
import pkgutil
import select
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from longcarry.configs.errors import Outage, UserError
from longcarry.launch import commands
from longcarry.launch.runtime.reports import report_refusal

# How a network file system or a disk fails on one node, or for a while. Another try may succeed.
PASSING_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ESHUTDOWN, errno.ENOMEM)


def script(*first: str) -> None:
    """Run `main` as the whole process, with the arguments `first` before those of the command line.

    The process ends after the exit handlers, and skips the interpreter's teardown. A collective's thread that freed a
    tensor during the teardown would abort the process, and a job that had saved would look as if it had crashed.
    """
    status = 1
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode a document or a file's name
        sys.stdout.reconfigure(errors="backslashreplace")

    @atexit.register  # it is registered first, so it runs last
    def end() -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:
                os._exit(status or 120)  # as Python does
        os._exit(status)

    try:
        main([*first, *sys.argv[1:]])
        status = 0
    except SystemExit as leaving:
        if not isinstance(leaving.code, str):  # a string is an error message, whose status is 1
            status = leaving.code or 0
        raise


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        options = _parse(arguments)
        options.run(options)
    except UserError as error:
        _fail(error, str(error))
    except OSError as error:
        if isinstance(error, BrokenPipeError) and _reader_has_left():
            sys.exit(128 + signal.SIGPIPE)
        if error.filename is None and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        _fail(error, f"{error.filename or 'cannot write'}: {error.strerror}")
    except RuntimeError as error:
        if "home directory" not in str(error):  # which is how pathlib refuses ~data, wherever a path is expanded
            raise
        _fail(error, "a path begins with ~NAME, and there is no such user; ~/NAME lies in your home folder")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _fail(error: Exception, message: str) -> NoReturn:
    causes = (error, error.__context__)
    may_pass = any(isinstance(cause, OSError) and cause.errno in PASSING_FAULTS for cause in causes)
    if not may_pass and not isinstance(error, Outage):
        report_refusal(error)
    sys.exit(f"longcarry: {message}")


def _reader_has_left() -> bool:
    """Whether our output's reader has quit, as `| head` does. Any other broken pipe is a fault that must be shown."""
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLERR)
    return bool(outputs.poll(0))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="longcarry", description="Pretrain language models with recurrent memory.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{name}")
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options, rest = parser.parse_known_args(arguments)
    if rest:  # argparse takes no positional argument after an option, so overrides that follow one end up here
        if "overrides" not in options or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        options.overrides = [*options.overrides, *rest]
    return options
