"""Make the variables of python, deepspeed, torchrun and srun look alike. Runs before torch is imported."""

import logging
import os
import re
import socket
import subprocess
import tempfile
import warnings
from pathlib import Path

from longcarry.configs.errors import UserError


def prepare_environment() -> tuple[int, int]:
    """Set RANK, WORLD_SIZE, LOCAL_RANK and what goes with them. Returns this rank and the number of ranks."""
    env = os.environ
    if "RANK" not in env or "WORLD_SIZE" not in env:
        # A batch script or an salloc shell has SLURM_PROCID too, but is not one of a step's tasks.
        if "SLURM_STEP_NUM_TASKS" in env:
            _adopt_srun()
        else:
            env.update(RANK="0", WORLD_SIZE="1")
    env.setdefault("LOCAL_RANK", "0")
    prepare_compilers()
    # OpenMP's threads would spin for milliseconds after each operation, on the cores that the Numba kernels need.
    env.setdefault("GOMP_SPINCOUNT", "10000")
    # Ranks that each take every core slow one another many times over.
    if (sharing := int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1)) > 1:
        env.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // sharing)))
    return int(env["RANK"]), int(env["WORLD_SIZE"])


def prepare_compilers() -> None:
    """Also for a command that compiles nothing itself, since some of torch's own kernels are in Triton."""
    env = os.environ
    if not env.get("TRITON_CACHE_DIR") or not env.get("TORCHINDUCTOR_CACHE_DIR"):
        caches = _node_folder()
        env.setdefault("TRITON_CACHE_DIR", str(caches / "triton"))
        env.setdefault("TORCHINDUCTOR_CACHE_DIR", str(caches / "inductor"))
    env.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # as it has been; Triton 3.9 warns at each start unless it is set


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def quieten_deepspeed() -> None:
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)  # it talks on import
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # of DeepSpeed's own calls
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")  # which is the rank's


def _adopt_srun() -> None:
    env = os.environ
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=env["SLURM_LOCALID"])
    env.setdefault("OMP_NUM_THREADS", env.get("SLURM_CPUS_PER_TASK", "1"))
    if env["WORLD_SIZE"] == "1":
        return
    # train.sbatch sets both. These serve a bare srun.
    env.setdefault("MASTER_PORT", str(10_000 + (int(env["SLURM_JOB_ID"]) + 7919 * int(env["SLURM_STEP_ID"])) % 20_000))
    if "MASTER_ADDR" not in env:
        first = _scontrol("hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
        env["MASTER_ADDR"] = re.findall(r"NodeAddr=(\S+)", _scontrol("node", first))[0]  # its name may not resolve


def _scontrol(*what: str) -> str:
    return subprocess.run(["scontrol", "show", *what], check=True, capture_output=True, text=True).stdout


def _node_folder() -> Path:
    """For compiled kernels. In a shared home folder, ranks on different nodes would race."""
    folder = Path(tempfile.gettempdir(), f"longcarry-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user; set TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR")
    return folder
