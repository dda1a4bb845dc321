"""Whether all ranks see the same run folder, and how fast they write to it together."""

import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

from longcarry.configs.files import write_durably
from longcarry.launch.runtime.ranks import Ranks

BYTES_A_RANK = 2**26


def probe(run_dir: Path, ranks: Ranks) -> tuple[str | None, float | None]:
    """Returns what is wrong on this rank, or else its rate in GB/s. It leaves nothing behind, not even the folder."""
    scratch = ranks.on_rank_zero(lambda: _nearest_existing(run_dir) / f".longcarry-doctor-{uuid.uuid4().hex}")
    fault = ranks.on_rank_zero(lambda: _make(scratch))
    rate = None
    if not fault:
        try:
            data = os.urandom(BYTES_A_RANK)  # which no file system can compress
            began = time.perf_counter()
            write_durably(scratch / str(ranks.rank), data)
            rate = len(data) / (time.perf_counter() - began) / 1e9
        except FileNotFoundError:
            fault = f"does not see what the first rank writes in {scratch.parent}"
        except OSError as error:
            fault = f"cannot write in {scratch.parent}: {error.strerror}"
    ranks.wait()
    if ranks.is_first:
        with suppress(FileNotFoundError):
            shutil.rmtree(scratch)
    return fault, rate


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.is_dir())


def _make(scratch: Path) -> str | None:
    try:
        scratch.mkdir()
    except OSError as error:
        return f"cannot write in {scratch.parent}: {error.strerror}"
    return None
