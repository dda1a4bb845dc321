"""Choose the ZeRO stage, and the keys beside it, for the devices that the job has."""

import socket
from collections import Counter

import psutil
import torch

from longcarry.configs.schema import Config
from longcarry.launch.plan.choice import choose_layout
from longcarry.launch.runtime.ranks import Ranks


def with_chosen_layout(config: Config, ranks: Ranks) -> Config:
    """It goes by all of a device's memory, not by what is free, so that a restart on like devices chooses alike."""
    ranks_by_host = Counter(ranks.gather(socket.gethostname()))
    if ranks.device.type == "cuda":
        memory = torch.cuda.get_device_properties(ranks.device).total_memory
    else:
        memory = psutil.virtual_memory().total // ranks_by_host[socket.gethostname()]
    return choose_layout(config, ranks.size, min(ranks_by_host.values()), min(ranks.gather(memory)))
