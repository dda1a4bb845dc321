"""Notices, from a thread of its own, what the training thread may be too busy to: signals, and a hang."""

import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from longcarry.launch.runtime.console import say

PLANNED = signal.SIGUSR1  # a stop that is no failure, such as the one before a time limit
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, PLANNED)
TICK = 0.25
SECONDS_FOR_OTHER_STACKS = 5
SECONDS_AFTER_A_SIBLINGS_DEATH = 20  # enough for the saver to finish what it can


class Watchdog:
    def __init__(self, rank: int, hang_minutes: float) -> None:
        """Takes over the process's signals, so build it once, on the main thread, and early."""
        self.rank, self.hang_seconds = rank, 60 * hang_minutes
        self.stop = 0  # the signal that asked for a stop
        self._guarding, self._idle = False, 0.0
        self._siblings: list[psutil.Process] = []
        # The outer `deepspeed` process passes no signal on, so its death is all that shows of one.
        ancestors = psutil.Process().parents()[:2] if "CROSS_RANK" in os.environ else []
        self._launchers = [process for process in ancestors if "deepspeed" in " ".join(process.cmdline()[:4])]
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in STOPS:
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
                continue  # under nohup
            signal.signal(number, lambda *_: None)  # Python runs a handler only when the main thread is free
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def beat(self) -> None:
        self._idle = 0.0

    @contextmanager
    def guard(self) -> Iterator[None]:
        """From now on there is work to lose, so a signal only sets `stop`. Until now it ended the process."""
        self._guarding, self._siblings = True, self._launchers[0].children() if self._launchers else []
        yield
        self._siblings = []  # they are about to end in good order

    def _watch(self) -> None:
        interrupts, bereft = 0, 0.0
        # Ticks are counted, not the clock, so that a suspended job does not look hung.
        while self._idle < self.hang_seconds:
            if select.select([self._signals], [], [], TICK)[0]:
                number = os.read(self._signals, 1)[0]
                interrupts += number == signal.SIGINT
                if number in STOPS:
                    self._ask_to_stop(number, at_once=interrupts > 1)
            elif self.stop in (0, PLANNED) and not all(map(_is_alive, self._launchers)):
                self._ask_to_stop(signal.SIGTERM, at_once=False)
            if not all(map(_is_alive, self._siblings)) and (bereft := bereft + TICK) > SECONDS_AFTER_A_SIBLINGS_DEATH:
                os._exit(1)  # `deepspeed` would wait half a minute for each rank in turn
            self._idle += TICK
        stack = "".join(traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0]))
        say(f"\nlongcarry: rank {self.rank} is stuck, for {self.hang_seconds:g} s (train.hang_minutes), at:\n{stack}")
        time.sleep(SECONDS_FOR_OTHER_STACKS)
        os._exit(1)

    def _ask_to_stop(self, number: int, at_once: bool) -> None:
        if at_once or (not self._guarding and number != PLANNED):
            os._exit(128 + number)
        if number == signal.SIGINT and self.rank == 0:
            say("\nsaving after this step; Ctrl-C again to quit without that")
        if self.stop in (0, PLANNED):
            self.stop = number


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
