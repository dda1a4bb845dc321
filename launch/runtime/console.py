import os
from contextlib import suppress


def say(text: str) -> None:
    """In one write, so that ranks do not mix their lines. A closed pipe, as after Ctrl-C on `| tee`, ends no run."""
    with suppress(OSError):
        os.write(1, os.fsencode(f"{text}\n"))
