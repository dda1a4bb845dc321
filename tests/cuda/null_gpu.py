"""Build the null GPU, and run `longcarry` commands on it. docs/cuda-check.md says what that shows."""

import fcntl
import hashlib
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SITE = Path(sysconfig.get_path("purelib"))
# The compile caches hold what was tuned on made-up times, so they must never serve a real GPU.
FOLDER = Path(sys.prefix, "null-gpu")
HANG_SECONDS = 1200


class Card(NamedTuple):
    architecture: int
    gib: int  # what is left to torch beside CUDA's own memory


H100 = Card(90, 78)
A100 = Card(80, 78)
RTX_4090 = Card(89, 22)


class Outcome(NamedTuple):
    status: int
    output: str
    faults: list[str]
    peaks: list[int]  # the allocator's, in bytes, for each stage of training


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _called_functions():
    """All that torch and Triton can ask of the runtime, the driver, cuBLAS and NCCL."""
    libraries = [SITE / f"torch/lib/lib{name}.so" for name in ("torch_cuda", "c10_cuda", "torch_python")]
    imported = _output("nm", "--dynamic", "--undefined-only", *libraries)
    names = set(re.findall(r" ((?:cuda[A-Z]|__cudaGetKernel|cublas|nccl)\w*)", imported))
    for name in ("driver.c", "driver.py"):
        source = (SITE / "triton/backends/nvidia" / name).read_text()
        names.update(re.findall(r"\b(cu[A-Z]\w*)\(", source))
    return {name for name in names if not name.endswith("Handle") or name.startswith("cuda")} | {"cuModuleUnload"}


def _build(folder):
    headers = [f"-I{SITE}/nvidia/cu13/include", f"-I{SITE}/triton/backends/nvidia/include"]
    _output("gcc", "-O1", "-fPIC", "-c", HERE / "null_gpu.c", *headers, "-o", folder / "device.o")
    defined = set(_output("nm", "--defined-only", "--just-symbols", folder / "device.o").split())
    empty = [f"int {name}() {{ return 0; }}\n" for name in sorted(_called_functions() - defined)]
    (folder / "rest.c").write_text("".join(empty))
    parts = [folder / "device.o", folder / "rest.c"]
    _output("gcc", "-fPIC", "-shared", "-Wl,-soname,libcuda.so.1", *parts, "-ldl", "-o", folder / "libcuda.so.1")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


@cache
def library():
    folder = FOLDER / hashlib.sha256((HERE / "null_gpu.c").read_bytes()).hexdigest()[:8]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcuda.so").exists():
            _build(folder)
    return folder / "libcuda.so.1"


def environment(card, ranks):
    # tests/conftest.py asks for the interpreter, since its own process has no GPU.
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return inherited | {
        "LD_PRELOAD": str(library()),
        "TRITON_LIBCUDA_PATH": str(library().parent),
        "NULL_GPU_ARCHITECTURE": str(card.architecture),
        "NULL_GPU_GIB": str(card.gib),
        "TRITON_CACHE_DIR": str(FOLDER / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(FOLDER / "inductor"),
        "PYTORCH_KERNEL_CACHE_PATH": str(FOLDER),
        "CUDA_CACHE_DISABLE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "TORCH_NCCL_RANKS_PER_ROOT": "65536",  # or rank 0 would wait for the other roots of a large job
        "PYTHONFAULTHANDLER": "1",
        "RANK": "0",
        "WORLD_SIZE": str(ranks),
        "PYTHONPATH": str(ROOT),
    }


def longcarry(*arguments, card=H100, ranks=1, entry="tests.cuda.rank"):
    """The command, as the first of so many ranks."""
    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, "-m", entry, report.name, *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": HANG_SECONDS}
        result = subprocess.run(command, env=environment(card, ranks), **options)
        observed = json.loads(report.read() or '{"faults": ["the process left no report"], "peaks": []}')
    return Outcome(result.returncode, result.stdout, **observed)
