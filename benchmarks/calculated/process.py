"""Price a case in a process of its own, into which the null GPU is loaded."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.calculated.bill import Price
from benchmarks.calculated.cases import CASES
from tests.cuda.null_gpu import H100, HANG_SECONDS, ROOT, environment


class Failure(Exception):
    """Its message is all that the process printed."""

    @property
    def cause(self) -> str:
        """Its last line, apart from the warning with which NCCL leaves."""
        lines = [line for line in str(self).splitlines() if line and "Warning" not in line]
        return lines[-1]


def price_of(name: str, overrides: Sequence[str] = (), ranks: int | None = None) -> Price:
    """`ranks` takes the place of the case's own number."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "price")
        command = [sys.executable, "-m", "benchmarks.calculated.rank", result, name, *overrides]
        variables = environment(H100, ranks or CASES[name].ranks)
        if not CASES[name].is_ours:
            variables["PYTHONPATH"] += f":{ROOT}/.venv/fp8"  # for torchao
        try:
            subprocess.check_output(command, stderr=subprocess.STDOUT, cwd=ROOT, env=variables, timeout=HANG_SECONDS)
        except subprocess.CalledProcessError as error:
            raise Failure(error.output.decode(errors="replace") or str(error)) from None
        except subprocess.TimeoutExpired:
            raise Failure(f"it took over {HANG_SECONDS} s") from None
        return pickle.loads(result.read_bytes())
