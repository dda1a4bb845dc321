"""Train through faults at random moments, and demand the unbroken run's losses, bit for bit.

    python -m benchmarks.faults --faults 120 --slurm-jobs 1

Real DeepSpeed ranks run on the CPU. Filling a disk mounts a small tmpfs, which needs root; without that, a limit on
the ranks' file sizes stands in. Each SLURM job runs on a private cluster, and lives through two crashes and a hang.
"""

import argparse
import contextlib
import logging
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.launch.fault_campaign import LAYOUTS, campaign
from tests.slurm import fault_campaign as under_slurm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=120)
    slurm_jobs = len(LAYOUTS) if shutil.which("slurmd") else 0
    parser.add_argument("--slurm-jobs", type=int, default=slurm_jobs, help="one for each layout, if SLURM is installed")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # its reader reports each restart
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        disk = Path(scratch, "disk")
        disk.mkdir()
        if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=False).returncode == 0:
            stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        struck = campaign(options.faults, options.seed, Path(scratch), disk)
        for job in range(options.slurm_jobs):
            folder = Path(scratch, f"job-{job}")
            folder.mkdir()
            layout = LAYOUTS[job % len(LAYOUTS)]
            struck += under_slurm.campaign(list(under_slurm.FAULTS), layout, options.seed + job, folder)
        for fault, count in sorted(struck.items()):
            print(f"{count:>4}  {fault}")


if __name__ == "__main__":
    main()
