"""Map one function over many items on all cores, in order and in bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from longcarry.configs.errors import UserError

BYTES_PER_WORKER = 2**22  # the least input that is worth starting a process for
# How much may be submitted and not yet collected, for each worker.
ITEMS_AHEAD = 4
BYTES_AHEAD = 2**25

_function: Callable[[Any], Any]  # set in each worker process


def worker_count(input_bytes: int) -> int:
    return max(1, min(len(os.sched_getaffinity(0)), input_bytes // BYTES_PER_WORKER))


def batched_by_size[T](items: Iterable[T], size: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Group consecutive items. A batch ends as soon as its sizes add up to the limit."""
    batch = []
    total = 0
    for item in items:
        batch.append(item)
        total += size(item)
        if total >= limit:
            yield batch
            batch = []
            total = 0
    if batch:
        yield batch


class Workers:
    """A pool of processes, each of which is sent `function` once. With a count of one, this process does the work."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self._function = function
        self._count = count
        context = multiprocessing.get_context("spawn")  # a fork would copy the locks of our other threads
        self._pool = ProcessPoolExecutor(count, context, _start, (function,)) if count > 1 else None

    def map(self, items: Iterable[Any], size: Callable[[Any], int] = lambda _: 0) -> Iterator[Any]:
        if self._pool is None:
            yield from map(self._function, items)
            return
        pending: deque[tuple[Future, int]] = deque()
        pending_bytes = 0
        try:
            for item in items:
                item_bytes = size(item)
                pending.append((_submit(self._pool, item), item_bytes))
                pending_bytes += item_bytes
                while len(pending) > ITEMS_AHEAD * self._count or pending_bytes > BYTES_AHEAD * self._count:
                    future, item_bytes = pending.popleft()
                    pending_bytes -= item_bytes
                    yield future.result()
            while pending:
                future, _ = pending.popleft()
                yield future.result()
        except BrokenProcessPool:
            raise UserError("a worker was killed, perhaps for lack of memory; the same command carries on") from None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _submit(pool: ProcessPoolExecutor, item: Any) -> Future:
    """Submit with SIGINT blocked. A worker that starts now inherits that, so Ctrl-C cannot interrupt its imports."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        return pool.submit(_call, item)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Leave no worker behind when the parent is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
