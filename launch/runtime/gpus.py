"""Whether this process was given GPUs, and what to tell a user whose CUDA does not start on them."""

import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import torch

from longcarry.launch.runtime.environment import node_name

DEVICE_FILES = Path("/dev")
DRIVER_FILE = Path("/sys/module/nvidia/version")
# The oldest driver for each major version of CUDA, from NVIDIA's release notes.
FIRST_DRIVERS = {12: 525, 13: 580}
# The builds of torch to recommend, by the oldest driver that each runs on.
BUILDS = {
    580: "torch's default build, for CUDA 13",
    570: "torch==2.11.0+cu128, for CUDA 12.8",
    525: "torch==2.11.0+cu126, for CUDA 12.6",
}


def cuda_fault() -> str | None:
    """A message for the user if this process was given GPUs and CUDA does not start. Otherwise None."""
    if os.environ.get("DS_ACCELERATOR", "cuda") != "cuda":
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # the error says the same
            torch.cuda.init()
        return None
    except (RuntimeError, AssertionError) as error:  # a CPU build raises the second
        cause = str(error).strip().partition("\n")[0]
    if not _was_given_gpus():
        return None
    driver = driver_version()
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return (
        f"this job was given GPUs, but CUDA does not start on {node_name()}: {cause}\n"
        f"  NVIDIA's driver there is {driver or 'not loaded'}, and torch is {torch.__version__}, {build}.\n"
        f"  {_advice(driver)}\n"
        "  To run on the CPU instead, set DS_ACCELERATOR=cpu."
    )


def driver_version() -> str | None:
    """Ask nvidia-smi, or else the kernel: a container may lack the tool, and a half-done upgrade breaks it."""
    if listed := _listed_drivers():
        return listed[0]
    return DRIVER_FILE.read_text().strip() if DRIVER_FILE.exists() else None


def _listed_drivers() -> list[str]:
    """One entry for each GPU that this process can reach."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True).stdout
    return re.findall(r"^\d+\.[\d.]+", answer, re.MULTILINE)


def _was_given_gpus() -> bool:
    """CUDA_VISIBLE_DEVICES can only rule GPUs out, because `deepspeed` sets it on a machine without GPUs too."""
    env = os.environ
    if env.get("DS_ACCELERATOR") == "cuda":
        return True
    if env.get("SLURM_GPUS_ON_NODE", "0") != "0" or "SLURM_STEP_GPUS" in env or "SLURM_JOB_GPUS" in env:
        return True
    if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if _listed_drivers():
        return True
    # Under SLURM the device files prove nothing, since a job can see those that it may not open.
    return "SLURM_JOB_ID" not in env and any(DEVICE_FILES.glob("nvidia[0-9]*"))


def _advice(driver: str | None) -> str:
    release = int(driver.partition(".")[0]) if driver else 0
    newest = max(BUILDS)
    if release < min(BUILDS):
        return (
            f"Load a driver of release {newest} or later, and use {BUILDS[newest]}. A container needs --nv or --gpus."
        )
    major = int(torch.version.cuda.partition(".")[0]) if torch.version.cuda else None
    if major in FIRST_DRIVERS and release >= FIRST_DRIVERS[major]:
        return "That build suits that driver, so look at the node's GPUs, and at what hides them from this process."
    build = BUILDS[max(oldest for oldest in BUILDS if oldest <= release)]
    return f"Install {build}, which runs on that driver; PyTorch's page of previous versions has the command."
