"""`python -m tests.cuda.rank REPORT COMMAND ...`: a `longcarry` command on the null GPU, under observation."""

import json
import sys
from pathlib import Path

from longcarry.launch import cli
from longcarry.launch.runtime.environment import quieten_deepspeed


def main():
    quieten_deepspeed()

    from tests.cuda import stand_ins
    from tests.cuda.observer import Observer

    report = Path(sys.argv.pop(1))
    stand_ins.for_values()
    stand_ins.for_other_ranks()
    observer = Observer()
    try:
        cli.script()
    finally:
        report.write_text(json.dumps({"faults": sorted(observer.faults), "peaks": observer.peaks}))


if __name__ == "__main__":
    main()
