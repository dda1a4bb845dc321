"""Set up the process group, for torch and for DeepSpeed."""

import logging
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from longcarry.launch.runtime.allocator import keep_freed_memory
from longcarry.launch.runtime.environment import node_name
from longcarry.launch.runtime.gpus import cuda_fault
from longcarry.launch.runtime.ranks import Ranks
from longcarry.launch.runtime.reports import UnfitNodes
from longcarry.launch.runtime.watchdog import Watchdog


@contextmanager
def join(watchdog: Watchdog, verbose: bool = False) -> Iterator[Ranks]:
    """Join the ranks that `prepare_environment` has found. With `verbose`, DeepSpeed logs what it does."""
    if verbose:
        for log in (deepspeed.logger, *deepspeed.logger.handlers):
            log.setLevel(logging.INFO)
    timeout = watchdog.collectives_timeout
    own_fault = cuda_fault()
    watchdog.meetings += 1
    store, rank, size = _rendezvous(timeout)
    _require_working_gpus(store, rank, size, own_fault)
    device = _select_device()
    backend = get_accelerator().communication_backend_name()
    device_id = device if device.type == "cuda" and size > 1 else None  # as DeepSpeed itself would pass
    watchdog.meetings += 1
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size, device_id=device_id)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=verbose, timeout=timeout)
    watchdog.count_collectives = _count_collectives
    ranks = Ranks(rank, size, device, store, watchdog)
    yield ranks
    # An exception skips this: the other ranks may be inside a collective, and the launcher will end them.
    ranks.wait()
    dist.destroy_process_group()


def _count_collectives() -> int:
    """The collectives that this rank has begun, in all groups. A stack cannot show it, as on a GPU none blocks."""
    groups = list(dist.distributed_c10d._world.pg_map)
    return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]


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
    store = dist.PrefixStore("longcarry", store)
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun's store keeps the keys of earlier attempts
        store = dist.PrefixStore(_name_attempt(store, size) if rank == 0 else _ask_for_attempt(store), store)
    return store, rank, size


def _name_attempt(store: dist.Store, size: int) -> str:
    """Make up a name for this attempt, and answer each ticket with it until all other ranks have it.

    torchrun's count of restarts would not do as a name, because each node counts only the failures that it saw itself.
    """
    attempt = uuid.uuid4().hex
    answered = 0
    while store.add(f"{attempt}/told", 0) < size - 1:
        tickets = store.add("tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"answer/{ticket}", attempt)
        answered = tickets
        time.sleep(0.02)
    return attempt


def _ask_for_attempt(store: dist.Store) -> str:
    """No ticket is drawn twice, so the answer cannot be left over from an earlier attempt."""
    ticket = store.add("tickets", 1)
    attempt = store.get(f"answer/{ticket}").decode()
    store.add(f"{attempt}/told", 1)
    return attempt


def _require_working_gpus(store: dist.Store, rank: int, size: int, own_fault: str | None) -> None:
    """Fail on every rank if CUDA does not start on one that was given a GPU.

    The ranks tell each other through the store, because a rank without CUDA cannot join a collective.
    """
    keys = [f"cuda-fault/{other}" for other in range(size)]
    store.set(keys[rank], f"{node_name()} {own_fault}" if own_fault else "")
    answers = [answer.decode() for answer in store.multi_get(keys) if answer]
    if not answers:
        return
    by_node = dict(sorted(answer.split(" ", 1) for answer in answers))
    faults = list(by_node.values())
    if rank == 0:  # it serves the store, so it must be the last to leave
        store.wait([f"cuda-fault-read/{other}" for other in range(1, size)])
        message = "\n".join(faults)
    else:
        store.set(f"cuda-fault-read/{rank}", "")
        message = own_fault or faults[0]
    raise UnfitNodes(message, by_node, is_every_rank=len(answers) == size)
