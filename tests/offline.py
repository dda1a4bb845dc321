"""Run the checkout on a host with no network, against a deadline. Needs only the standard library."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def use_checkout_and_wheels(site: Path) -> None:
    """For the processes that this one starts. The environment of `make setup` needs no wheels."""
    site.mkdir()
    if (wheels := sorted(ROOT.glob(".whl/*.whl"))) and Path(sys.prefix).resolve() != (ROOT / ".venv").resolve():
        pip = ["pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site]
        subprocess.run([sys.executable, "-m", *pip, *wheels], check=True)
    (site / "longcarry").symlink_to(ROOT)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))


def gpu_name() -> str:
    """Empty if there is none. Another process asks, so that this one holds none of its memory."""
    probe = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return subprocess.check_output([sys.executable, "-c", probe], text=True).strip()


def run(command: Sequence[str | Path], log: Path, deadline: float) -> tuple[int, str]:
    """The exit status and the output. Past the deadline the command is killed, with all that it started."""
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, start_new_session=True)
    try:
        process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        pass
    finally:
        if process.returncode is None:  # also on Ctrl-C, which does not reach another session
            os.killpg(process.pid, signal.SIGKILL)
    return process.wait(), log.read_text(errors="replace")
