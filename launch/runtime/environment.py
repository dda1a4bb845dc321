"""Give a process the same environment variables under python, deepspeed, torchrun and srun, before torch is loaded."""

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
    ranks_on_node = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1)
    if ranks_on_node > 1:
        cores = len(os.sched_getaffinity(0))
        env.setdefault("OMP_NUM_THREADS", str(max(1, cores // ranks_on_node)))
    return int(env["RANK"]), int(env["WORLD_SIZE"])


def prepare_compilers() -> None:
    """Set the compilers' caches. A command that compiles nothing needs this too: some of torch's kernels are Triton."""
    env = os.environ
    if not env.get("TRITON_CACHE_DIR") or not env.get("TORCHINDUCTOR_CACHE_DIR"):
        caches = _node_folder()
        env.setdefault("TRITON_CACHE_DIR", str(caches / "triton"))
        env.setdefault("TORCHINDUCTOR_CACHE_DIR", str(caches / "inductor"))
    # This is Triton's default, but Triton 3.9 warns at each start unless it is set.
    env.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def quieten_deepspeed() -> None:
    """Call it before DeepSpeed is imported, which already logs. The two warnings are about DeepSpeed's own calls."""
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")


def port_of_step(job_id: int, step_id: int) -> int:
    """The port on which the ranks of a SLURM step meet. Each rank works it out alone, and nearby ids do not collide."""
    return 10_000 + (job_id + 7919 * step_id) % 20_000


def _adopt_srun() -> None:
    env = os.environ
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=env["SLURM_LOCALID"])
    env.setdefault("OMP_NUM_THREADS", env.get("SLURM_CPUS_PER_TASK", "1"))
    if env["WORLD_SIZE"] == "1":
        return
    env.setdefault("MASTER_PORT", str(port_of_step(int(env["SLURM_JOB_ID"]), int(env["SLURM_STEP_ID"]))))
    if "MASTER_ADDR" not in env:  # train.sbatch sets it, and a bare srun does not.
        first = _scontrol("hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
        env["MASTER_ADDR"] = re.findall(r"NodeAddr=(\S+)", _scontrol("node", first))[0]  # its name may not resolve


def _scontrol(*what: str) -> str:
    return subprocess.run(["scontrol", "show", *what], check=True, capture_output=True, text=True).stdout


def _node_folder() -> Path:
    """A folder on this node for compiled kernels. In a shared home folder, ranks on different nodes would race."""
    folder = Path(tempfile.gettempdir(), f"longcarry-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user; set TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR")
    return folder
