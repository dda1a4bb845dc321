"""`train.micro_batch: auto`: measure a step's memory, and grow the micro-batch as far as that shows to be safe."""

import ctypes
import socket

import psutil
import torch

from longcarry.configs.errors import UserError
from longcarry.data.loader.layout import Layout, assign_lanes
from longcarry.launch.engine.engine import Engine
from longcarry.launch.plan import carried_state
from longcarry.launch.runtime.ranks import Ranks

USABLE = 0.85  # the rest is for fragmentation, evaluation and checkpoints
MOST_FILLER = 0.03  # more would cost more than a larger pass gains


def fit(engine: Engine) -> Layout:
    """Changes `engine.rows` as it goes. All ranks must call it together.

    A step's memory grows at most in proportion to its rows, so each measured size bounds all larger ones. No trial
    then runs out of memory, which would leave the other ranks waiting inside a collective.
    """
    config, ranks = engine.config, engine.ranks
    most = -(-config.data.lanes // ranks.size)
    dealt = (assign_lanes(config.data.lanes, rows, ranks.rank, ranks.size) for rows in range(1, most + 1))
    layouts = {one.rows: one for one in dealt if len(one.groups) * one.rows <= (1 + MOST_FILLER) * most}
    limit = memory_limit(config.train.memory_gib, ranks)
    while True:
        engine.backward(engine.filler_loss())  # every later pass of a step runs beside its gradients
        resting = _at_rest(ranks.device)
        engine.dry_step()
        by_row = (_peak(ranks.device) - resting) / engine.rows
        needs = {rows: resting + rows * by_row + carried_state(config, one) for rows, one in layouts.items()}
        shares = dict(zip(needs, ranks.all_reduce_max([need / limit for need in needs.values()]).tolist(), strict=True))
        if engine.rows == 1 and shares[1] > 1:
            raise UserError(
                f"train.micro_batch=auto: one lane at a time takes {shares[1]:.0%} of a rank's memory; "
                "use train.activation_checkpointing=true, a higher train.zero, or a smaller data.chunk"
            )
        rows = max(rows for rows, share in shares.items() if share <= USABLE or rows <= engine.rows)
        if rows == engine.rows:
            ranks.say(f"train.micro_batch=auto chose {rows}, which takes {shares[rows]:.0%} of a rank's memory")
            return layouts[rows]
        engine.rows = rows


def memory_limit(gib: float | None, ranks: Ranks) -> float:
    device = ranks.device
    if device.type == "cuda":
        there = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        sharing = ranks.gather(socket.gethostname()).count(socket.gethostname())
        there = psutil.virtual_memory().available // sharing + _peak(device)
    return min(there, gib * 2**30) if gib else there


def _at_rest(device: torch.device) -> int:
    """The bytes in use. The peak starts again from them."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    else:
        ctypes.CDLL(None).malloc_trim(0)
    return _peak(device)


def _peak(device: torch.device) -> int:
    """On a CPU the process keeps the memory that it frees, so what is resident is also the peak."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss
