"""`python faulty_rank.py longcarry train ...`: the real command, with a fault in the place of torch and training.

FAULTS has a word for each start of the job, and its last word repeats. Rank 1 has the fault.
"""

import errno
import os
import signal
import sys
import threading
import time
from pathlib import Path

from longcarry.configs.errors import Outage, UserError
from longcarry.launch import cli
from longcarry.launch.commands import train
from longcarry.launch.runtime.environment import node_name
from longcarry.launch.runtime.reports import UnfitNodes, report

START = int(os.environ.get("SLURM_RESTART_COUNT", 0))
ERRORS = {
    "raise": ImportError("a broken library"),
    "refuse": UserError("a wrong config"),
    "too-large": type("OutOfMemoryError", (RuntimeError,), {})("CUDA out of memory"),  # as torch names it
    "stale": OSError(errno.ESTALE, "Stale file handle", "shard.tar"),
    "outage": Outage("cannot read s3://shards"),
    "network": RuntimeError("NCCL error: remote process exited or there was a network error"),
    "unfit": UnfitNodes("no CUDA here", [node_name()], is_every_rank=False),
    "all-unfit": UnfitNodes("no CUDA anywhere", [node_name()], is_every_rank=True),
}


def meet(name):
    """Wait until both ranks have got here."""
    prefix = f"{os.environ['SLURM_JOB_ID']}-{START}-{name}"
    Path(f"{prefix}-{os.environ['RANK']}").touch()
    while len(list(Path().glob(f"{prefix}-*"))) < 2:
        time.sleep(0.02)


def fail(config, watchdog, amend):
    faults = os.environ["FAULTS"].split()
    fault = faults[min(START, len(faults) - 1)]
    print(f"start {START}: rank {watchdog.rank} is on {node_name()}", flush=True)
    if fault.startswith("save+"):
        report("saving")
        fault = fault.removeprefix("save+")
    meet("started")
    if fault == "none":
        return 0
    if fault == "hang":
        watchdog.meetings += watchdog.rank == 0
        watchdog.hang_seconds = 0
    elif fault == "raise-late":  # the rank that is cut off dies first
        with watchdog.guard():
            meet("guarded")
            while watchdog.rank == 1 and not watchdog.stop:
                time.sleep(0.02)
        raise ERRORS["raise" if watchdog.rank == 1 else "network"]
    elif watchdog.rank == 1:
        if fault in ERRORS:
            raise ERRORS[fault]
        os.kill(os.getpid(), getattr(signal, fault))
    threading.Event().wait()


if __name__ == "__main__":
    del sys.argv[1]
    train._train = fail
    cli.script()
