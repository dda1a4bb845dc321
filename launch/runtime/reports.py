"""What a rank tells slurm/train.sbatch, which decides from it whether to requeue the job, and which node to avoid.

An exit status cannot carry this, because srun gives one status for all ranks. A file cannot either, because a
container need share no folder with the script. So a report is a line on standard error, which the script takes out.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from longcarry.configs.errors import UserError
from longcarry.launch.runtime.environment import node_name

type Event = Literal[
    "started",  # with train.max_restarts
    "saving",
    "ended",  # in good order, with the exit status
    "refused",  # with an error that the user must put right
    "unfit",  # with "some" or "all" of the ranks, and then their nodes
    "crashed",  # with an error of its own, and that error's class
    # These three come with the rank's `Watchdog.position`.
    "cut-off",  # with an error in talking to other ranks
    "signalled",
    "stuck",
]


class UnfitNodes(UserError):
    """Some nodes cannot train. If all ranks are affected, the installation is likelier to be at fault than they are."""

    def __init__(self, message: str, nodes: Iterable[str], is_every_rank: bool) -> None:
        super().__init__(message)
        self.nodes = sorted(set(nodes))
        self.is_every_rank = is_every_rank


def report(event: Event, *details: object) -> None:
    """It does nothing unless train.sbatch listens."""
    if "LONGCARRY_REPORTS" not in os.environ:
        return
    words = ["longcarry-report:", event, os.environ["SLURM_PROCID"], node_name(), *map(str, details)]
    with suppress(OSError):
        os.write(2, f"{' '.join(words)}\n".encode())


def report_refusal(error: Exception) -> None:
    if isinstance(error, UnfitNodes):
        report("unfit", "all" if error.is_every_rank else "some", *error.nodes)
    else:
        report("refused")


def is_communication_error(error: Exception) -> bool:
    """Whether a collective or the store has failed, as they do when another rank dies. Gloo's errors have no class."""
    is_from_torch_distributed = type(error).__module__.startswith("torch.distributed")
    return is_from_torch_distributed or bool(re.search(r"\bgloo\b|\bNCCL\b", str(error), re.IGNORECASE))
