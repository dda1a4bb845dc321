"""One function over many items, on all cores, in order and in bounded memory."""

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

WORTH_A_PROCESS = 2**22  # bytes of input
ITEMS_AHEAD, BYTES_AHEAD = 4, 2**25  # for each worker

_function: Callable[[Any], Any]


def worker_count(input_bytes: int) -> int:
    return max(1, min(len(os.sched_getaffinity(0)), input_bytes // WORTH_A_PROCESS))


class Workers:
    """A count of one works in this process. `function` is sent to each of the others once."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self._function, self._count = function, count
        context = multiprocessing.get_context("spawn")  # a fork would copy the locks of our other threads
        self._pool = ProcessPoolExecutor(count, context, _start, (function,)) if count > 1 else None

    def map(self, items: Iterable[Any], size: Callable[[Any], int] = lambda _: 0) -> Iterator[Any]:
        if self._pool is None:
            yield from map(self._function, items)
            return
        ahead: deque[tuple[Future, int]] = deque()
        try:
            for item in items:
                ahead.append((_submit(self._pool, item), size(item)))
                while max(len(ahead) / ITEMS_AHEAD, sum(held for _, held in ahead) / BYTES_AHEAD) > self._count:
                    yield ahead.popleft()[0].result()
            while ahead:
                yield ahead.popleft()[0].result()
        except BrokenProcessPool:
            raise UserError("a worker was killed, perhaps for lack of memory; the same command carries on") from None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _submit(pool: ProcessPoolExecutor, item: Any) -> Future:
    """A worker that this starts inherits the blocked signal, so that Ctrl-C cannot break into its imports."""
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
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
