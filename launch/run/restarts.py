"""The limit on how often SLURM may start a job from the same checkpoint."""

import json
import os
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.configs.files import write_atomically


def limit_restarts(run_dir: Path, step: int, limit: int) -> None:
    """End a SLURM job that keeps being restarted without reaching a new checkpoint."""
    if "SLURM_JOB_ID" not in os.environ:
        return
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    path = run_dir / ".restarts"
    noted = json.loads(path.read_bytes()) if path.exists() else {}
    place = f"job {os.environ['SLURM_JOB_ID']}, step {step}"
    on_arrival = noted.get(place, restarts)  # SLURM's count when this job first started from this step
    in_vain = restarts - on_arrival
    if in_vain > limit:
        raise UserError(f"restarted {in_vain} times without getting past step {step} (train.max_restarts)")
    write_atomically(path, json.dumps({place: on_arrival}).encode())
