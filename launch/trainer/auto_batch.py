"""`train.micro_batch: auto`: measure a step's memory, and grow the micro-batch as far as that shows to be safe."""

import socket

import psutil
import torch

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.loader.layout import Layout, layout_of
from longcarry.launch.engine.engine import Engine
from longcarry.launch.plan.memory import USABLE, carried_state
from longcarry.launch.runtime.allocator import peak_memory, reset_peak_memory
from longcarry.launch.runtime.ranks import Ranks
from longcarry.launch.trainer.dry_step import dry_step, filler_loss

MOST_FILLER = 0.03  # a larger share of filler rows would cost more than a larger micro-batch gains


def largest_layout(engine: Engine) -> Layout:
    """Find the largest micro-batch that fits, changing `engine.rows` on the way. All ranks must call it together.

    A step's memory grows at most in proportion to its rows, so each measured size bounds all larger ones. No trial
    then runs out of memory, which would leave the other ranks waiting inside a collective.
    """
    ranks = engine.ranks
    layouts = _candidates(engine.config, ranks)
    limit = memory_limit(engine.config.train.memory_gib, ranks)
    while True:
        shares = _memory_shares(engine, layouts, limit)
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


def _candidates(config: Config, ranks: Ranks) -> dict[int, Layout]:
    """The layouts that need little filler, by their micro-batch size."""
    lanes_per_rank = len(layout_of(config, ranks.rank, ranks.size, 1).groups)
    layouts = {}
    for micro_batch in range(1, lanes_per_rank + 1):
        layout = layout_of(config, ranks.rank, ranks.size, micro_batch)
        if len(layout.groups) * layout.rows <= (1 + MOST_FILLER) * lanes_per_rank:
            layouts[layout.rows] = layout
    return layouts


def _memory_shares(engine: Engine, layouts: dict[int, Layout], limit: float) -> dict[int, float]:
    """Measure a step of `engine.rows`, and estimate the share of `limit` that each layout takes on the fullest rank."""
    device = engine.ranks.device
    engine.backward(filler_loss(engine))  # all passes of a step but the first run beside its gradients
    reset_peak_memory(device)
    at_rest = peak_memory(device)
    dry_step(engine)
    per_row = (peak_memory(device) - at_rest) / engine.rows
    needs = [at_rest + rows * per_row + carried_state(engine.config, layout) for rows, layout in layouts.items()]
    shares = engine.ranks.all_reduce_max([need / limit for need in needs]).tolist()
    return dict(zip(layouts, shares, strict=True))


def memory_limit(gib: float | None, ranks: Ranks) -> float:
    """The bytes that this rank may use: what it holds and its share of what is free, but at most `gib` GiB."""
    device = ranks.device
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        available = free + torch.cuda.memory_reserved(device)
    else:
        host = socket.gethostname()
        ranks_on_host = ranks.gather(host).count(host)
        available = psutil.virtual_memory().available // ranks_on_host + peak_memory(device)
    return min(available, gib * 2**30) if gib else available
