"""Output that is safe when many ranks share a terminal or a log."""

import os
from contextlib import suppress


def say(text: str) -> None:
    """Print in one write, so that ranks do not mix their lines.

    Errors are ignored, so that a closed pipe, as after Ctrl-C on `| tee`, does not end a run before it has saved.
    """
    with suppress(OSError):
        os.write(1, os.fsencode(f"{text}\n"))
