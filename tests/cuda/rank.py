"""`python -m tests.cuda.rank REPORT COMMAND ...`: a `longcarry` command on the null GPU, under observation."""

import json
import sys
from functools import partial
from pathlib import Path

from longcarry.launch import cli
from longcarry.launch.runtime.environment import quieten_deepspeed


def observed(main, report, arguments):
    """The imports happen inside `cli.script`, as a command's do. It would skip their exit handlers otherwise."""
    quieten_deepspeed()

    from tests.cuda import stand_ins
    from tests.cuda.observer import Observer

    stand_ins.for_values()
    stand_ins.for_other_ranks()
    observer = Observer()
    try:
        main(arguments)
    finally:
        report.write_text(json.dumps({"faults": sorted(observer.faults), "peaks": observer.peaks}))


def main():
    cli.main = partial(observed, cli.main, Path(sys.argv.pop(1)))
    cli.script()


if __name__ == "__main__":
    main()
