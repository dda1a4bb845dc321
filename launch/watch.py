"""Notices, from a thread of its own, what the training thread may be too busy to: signals, and a hang."""

import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

import psutil

PLANNED = signal.SIGUSR1  # a stop that is no failure, such as the one before a time limit
TICK = 0.25
SECONDS_FOR_OTHER_STACKS = 5


class Watch:
    def __init__(self, rank: int, hang_minutes: float) -> None:
        """Takes over the process's signals, so build it once, on the main thread, and early."""
        self.rank, self.hang_seconds = rank, 60 * hang_minutes
        self.stop = 0  # the signal that asked for a stop
        self._job_is_whole: Callable[[], bool] | None = None
        self._idle = 0.0
        # The outer `deepspeed` process passes no signal on, so its death is all that shows of one.
        ancestors = psutil.Process().parents()[:2] if "CROSS_RANK" in os.environ else []
        self._launchers = [process for process in ancestors if "deepspeed" in " ".join(process.cmdline()[:4])]
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGTERM, PLANNED):
            signal.signal(number, lambda *_: None)  # Python runs a handler only when the main thread is free
        threading.Thread(target=self._watch, name="watch", daemon=True).start()

    def beat(self) -> None:
        self._idle = 0.0

    def guard(self, job_is_whole: Callable[[], bool]) -> None:
        """From now on there is work to lose, so a signal only sets `stop`. Until now it ended the process."""
        self._job_is_whole = job_is_whole

    def _watch(self) -> None:
        interrupts = 0
        # Ticks are counted, not the clock, so that a suspended job does not look hung.
        while self._idle < self.hang_seconds:
            if select.select([self._signals], [], [], TICK)[0]:
                number = os.read(self._signals, 1)[0]
                interrupts += number == signal.SIGINT
                if number in (signal.SIGINT, signal.SIGTERM, PLANNED):
                    self._ask_to_stop(number, at_once=interrupts > 1)
            elif self.stop in (0, PLANNED) and not all(map(_is_alive, self._launchers)):
                self._ask_to_stop(signal.SIGTERM, at_once=False)
            elif self.stop and self._job_is_whole and not self._job_is_whole():
                os._exit(128 + self.stop)  # nothing can be saved, and the launcher waits for each rank in turn
            self._idle += TICK
        stack = "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]))
        _say(f"rank {self.rank} has made no progress for {self.hang_seconds:g} s (train.hang_minutes), at:\n{stack}")
        time.sleep(SECONDS_FOR_OTHER_STACKS)
        os._exit(1)

    def _ask_to_stop(self, number: int, at_once: bool) -> None:
        if at_once or (self._job_is_whole is None and number != PLANNED):
            os._exit(128 + number)
        if number == signal.SIGINT and self.rank == 0:
            _say("saving after this step; Ctrl-C again to quit without that")
        if self.stop in (0, PLANNED):
            self.stop = number


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _say(text: str) -> None:
    """In one write, so that ranks do not mix their lines. A pipe that Ctrl-C has closed must not end the watch."""
    with suppress(OSError):
        os.write(2, f"\nlongcarry: {text}\n".encode())
