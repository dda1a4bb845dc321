"""Numba is the extra `cpu`. These tests run the real command in a process that cannot import it."""

import os
import subprocess
import sys

from tests.launch.ranks import column, metrics, on_ranks, train

# With None in sys.modules, an import raises ModuleNotFoundError, just as it does when the package is not installed.
WITHOUT_NUMBA = (
    "import sys; sys.modules.update(numba=None, llvmlite=None); from longcarry.launch.cli import script; script()"
)
LONG_WINDOW = ["model.window=256", "train.steps=2"]  # With Numba installed, a run with this window would use it.


def train_without_numba(config_file, run_dir, *overrides):
    command = [sys.executable, "-c", WITHOUT_NUMBA, "train", config_file, f"run_dir={run_dir}", *overrides]
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_run_takes_the_portable_kernels_and_says_so(config_file, tmp_path):
    done = train_without_numba(config_file, tmp_path / "run", *LONG_WINDOW)
    assert done.returncode == 0, done.stderr
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("kernels:"))
    assert line.startswith("kernels: portable, because Numba cannot be imported") and "[cpu]" in line
    portable = train(config_file, tmp_path / "portable", *LONG_WINDOW, "train.kernels=portable")
    assert column(metrics(tmp_path / "run"), "loss", "grad_norm") == column(portable, "loss", "grad_norm")


def test_a_run_that_names_numba_stops_and_names_the_extra(config_file, tmp_path):
    done = train_without_numba(config_file, tmp_path, "train.kernels=numba")
    assert done.returncode == 1
    assert "longcarry: train.kernels=numba, but Numba cannot be imported" in done.stderr
    assert "the extra `cpu`" in done.stderr and "Traceback" not in done.stderr


def choose_while_rank_1_lacks_numba(ranks):
    from longcarry.launch.runtime.kernel_choice import installed_back_end

    if ranks.rank == 1:
        sys.modules["numba"] = None
    return installed_back_end("numba", ranks, required=False)


def test_if_one_rank_lacks_numba_no_rank_uses_it():
    """Ranks on different back ends would not make the same collective calls."""
    assert on_ranks(2, choose_while_rank_1_lacks_numba) == ["portable", "portable"]
