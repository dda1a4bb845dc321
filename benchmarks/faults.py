"""Train through faults at random moments, and demand the unbroken run's losses, bit for bit.

    python -m benchmarks.faults --faults 120

Two real DeepSpeed ranks run on the CPU. Filling a disk mounts a small tmpfs, which needs root; without that, a limit on
the ranks' file sizes stands in.
"""

import argparse
import contextlib
import logging
import subprocess
import tempfile
from pathlib import Path

from tests.launch.fault_campaign import campaign


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # its reader reports each restart
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        disk = Path(scratch, "disk")
        disk.mkdir()
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=False).returncode == 0:
            stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        for fault, count in sorted(campaign(options.faults, options.seed, Path(scratch), disk).items()):
            print(f"{count:>4}  {fault}")


if __name__ == "__main__":
    main()
