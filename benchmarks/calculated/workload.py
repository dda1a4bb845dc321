"""The tokens that both sides are given, and the way in which a step of either is priced."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.calculated.bill import Price
from benchmarks.calculated.meter import bill_for, host_seconds
from longcarry.configs.schema import Config
from longcarry.data.loader.batches import MicroBatch, pack

DOCUMENT = 1024  # tokens


def micro_batch(config: Config) -> MicroBatch:
    micro = pack([], config.train.first_micro_batch, config.data.chunk)
    micro.starts[:] = np.arange(config.data.chunk) % DOCUMENT == 0
    micro.targets[:] = 1
    return micro


def attended_keys(config: Config) -> float:
    """The mean over the queries of `micro_batch`."""
    position = np.arange(config.data.chunk) % DOCUMENT
    return float(np.minimum(position + 1, config.model.window).mean())


def price_passes(passes: Callable[[], object], tokens: int, keys: float, repeats: int = 1) -> Price:
    """`passes` takes `repeats` passes of so many `tokens` each. It must have been compiled."""
    torch.cuda.reset_peak_memory_stats()
    seconds = host_seconds(passes)
    peak_memory = torch.cuda.max_memory_allocated()
    bill = bill_for(passes, keys)
    bill.host_seconds = seconds / repeats
    bill.repeats = repeats
    return Price(tokens, bill, peak_memory)


def price_step(config: Config, passes: Callable[[], object], update: Callable[[], object], repeats: int = 1) -> Price:
    """As `price_passes`, and then the update."""
    tokens = config.train.first_micro_batch * config.data.chunk
    price = price_passes(passes, tokens, attended_keys(config), repeats)
    price.update = bill_for(update)
    passes()  # ZeRO-3 cannot update without new gradients.
    price.update.host_seconds = host_seconds(update, most_tries=1)
    price.peak_memory = max(price.peak_memory, torch.cuda.max_memory_allocated())
    return price
