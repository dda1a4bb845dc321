"""`scale_rank.py RESULTS CONFIG [key=value ...]`: one rank of `longcarry train`, with its updates and saves measured.

It runs against whichever release is on the path, so it imports nothing from its own checkout.
"""

import json
import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import psutil

from longcarry.launch.cli import main
from longcarry.launch.runtime.environment import prepare_environment, quieten_deepspeed


def bytes_so_far() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def measured_training(arguments: list[str]) -> dict[str, list[float]]:
    import torch.distributed as dist

    from longcarry.launch.engine.engine import Engine
    from longcarry.launch.trainer import loop

    series = defaultdict(list)
    backward, take_step, save = Engine.backward, loop.take_step, loop.Trainer._save
    backward_ended = 0.0

    def timed_backward(engine, loss):
        nonlocal backward_ended
        backward(engine, loss)
        backward_ended = time.perf_counter()

    def measured_step(engine, *others):
        """The update is all that follows the last backward pass."""
        engine.ranks.wait()
        before = bytes_so_far()
        with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
            values = take_step(engine, *others)
        engine.ranks.wait()
        series["update_seconds"].append(time.perf_counter() - backward_ended)
        series["step_bytes"].append(bytes_so_far() - before)
        series["all_to_alls"].append(all_to_all.call_count)
        return values

    def measured_save(trainer):
        """It then waits for the files, whose writing would take the cores from the next step."""
        trainer.engine.ranks.wait()
        before = bytes_so_far()
        began = time.perf_counter()
        save(trainer)
        trainer.engine.ranks.wait()
        series["save_seconds"].append(time.perf_counter() - began)
        series["save_bytes"].append(bytes_so_far() - before)
        trainer.saver.wait()

    with (
        patch.object(Engine, "backward", timed_backward),
        patch.object(loop, "take_step", measured_step),
        patch.object(loop.Trainer, "_save", measured_save),
    ):
        main(["train", *arguments])
    return series


if __name__ == "__main__":
    sys.path.pop(0)  # this folder's modules would hide others of the same name
    rank, _ = prepare_environment()
    quieten_deepspeed()
    results = measured_training(sys.argv[2:])
    if rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(results))
    os._exit(0)  # as the `longcarry` command leaves
