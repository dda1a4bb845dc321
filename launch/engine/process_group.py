"""Set up the process group, for torch and for DeepSpeed."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from longcarry.configs.errors import UserError
from longcarry.launch.runtime.allocator import keep_freed_memory
from longcarry.launch.runtime.gpus import cuda_fault
from longcarry.launch.runtime.ranks import Ranks
from longcarry.launch.runtime.watchdog import Watchdog


@contextmanager
def join(watchdog: Watchdog, verbose: bool = False) -> Iterator[Ranks]:
    """Join the ranks that `prepare_environment` has found. With `verbose`, DeepSpeed logs what it does."""
    if verbose:
        for log in (deepspeed.logger, *deepspeed.logger.handlers):
            log.setLevel(logging.INFO)
    # The watchdog shows where each rank is stuck, so it must notice a hang before torch's timeout does.
    timeout = timedelta(seconds=2 * watchdog.hang_seconds + 60)
    store, rank, size = _rendezvous(timeout)
    _require_working_gpus(store, rank, size)
    device = _select_device()
    backend = get_accelerator().communication_backend_name()
    device_id = device if device.type == "cuda" and size > 1 else None  # as DeepSpeed itself would pass
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size, device_id=device_id)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=verbose, timeout=timeout)
    ranks = Ranks(rank, size, device, store, watchdog)
    yield ranks
    # An exception skips this: the other ranks may be inside a collective, and the launcher will end them.
    ranks.wait()
    dist.destroy_process_group()


def _select_device() -> torch.device:
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        # DeepSpeed would spend a minute compiling this for an inference all-reduce that training never calls.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        keep_freed_memory()
        # Level 6 silences the profiler, which in a CUDA build reports the lack of a GPU as an error.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    else:
        # With --gpus-per-task=1, every task sees its own GPU as device 0.
        local_rank = int(os.environ["LOCAL_RANK"]) % accelerator.device_count()
        os.environ["LOCAL_RANK"] = str(local_rank)
        accelerator.set_device(local_rank)
    return torch.device(accelerator.current_device_name())


def _rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """Returns the job's key-value store, this rank, and the number of ranks."""
    if os.environ["WORLD_SIZE"] == "1":
        return dist.HashStore(), 0, 1  # a single rank needs no port
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    return dist.PrefixStore("longcarry", store), rank, size


def _require_working_gpus(store: dist.Store, rank: int, size: int) -> None:
    """Fail on every rank if CUDA does not start on one that was given a GPU.

    The ranks tell each other through the store, because a rank without CUDA cannot join a collective.
    """
    keys = [f"cuda-fault/{other}" for other in range(size)]
    own_fault = cuda_fault()
    store.set(keys[rank], own_fault or "")
    faults = sorted({fault.decode() for fault in store.multi_get(keys) if fault})
    if not faults:
        return
    if rank == 0:  # it serves the store, so it must be the last to leave
        store.wait([f"cuda-fault-read/{other}" for other in range(1, size)])
        raise UserError("\n".join(faults))
    store.set(f"cuda-fault-read/{rank}", "")
    raise UserError(own_fault or faults[0])
