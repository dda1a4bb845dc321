"""A thread that watches for signals and hangs, which the training thread cannot notice while it is in a collective."""

import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil

from longcarry.launch.runtime.console import say
from longcarry.launch.runtime.reports import report

PLANNED = signal.SIGUSR1  # a stop that is no failure, such as the one before a time limit
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, PLANNED)
TICK = 0.25  # seconds
SECONDS_FOR_OTHER_STACKS = 5
SECONDS_AFTER_A_SIBLINGS_DEATH = 20  # enough for the saver to finish what it can


class Watchdog:
    def __init__(self, rank: int, hang_minutes: float) -> None:
        """Takes over the process's signals, so build it once, on the main thread, and early."""
        self.rank = rank
        self.hang_seconds = 60 * hang_minutes
        self.stop = 0  # the signal that asked for a stop
        self.meetings = 0  # how often this rank has begun to wait for the others before it had a process group
        self.count_collectives: Callable[[], int] = lambda: 0
        self._guarding = False
        # Times are counted in ticks, and not read from the clock, so that a suspended job does not look hung.
        self._idle = 0.0
        self._since_a_sibling_died = 0.0
        self._interrupts = 0
        self._launchers = _deepspeed_launchers()
        self._siblings: list[psutil.Process] = []  # the ranks that `deepspeed` has started on this node
        self._signals = _redirect_signals()
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @property
    def collectives_timeout(self) -> timedelta:
        """The watchdog shows where each rank is stuck, so it must notice a hang before torch's timeout does."""
        return timedelta(seconds=2 * self.hang_seconds + 60)

    def beat(self) -> None:
        """Report progress. A rank that reports none for `hang_minutes` prints its stack and exits."""
        self._idle = 0.0

    def position(self) -> int:
        """How often this rank has begun to wait for the others. In a hang, they wait for the one that is behind."""
        try:
            return self.meetings + self.count_collectives()
        except RuntimeError:  # a back end that keeps no count must not keep this thread from ending the process
            return self.meetings

    @contextmanager
    def guard(self) -> Iterator[None]:
        """From now on there is work to lose, so a signal only sets `stop`. Until now it ended the process."""
        self._guarding = True
        if self._launchers:
            self._siblings = self._launchers[0].children()
        yield
        self._siblings = []  # they are about to end in good order

    def _watch(self) -> None:
        while self._idle < self.hang_seconds:
            has_signal, _, _ = select.select([self._signals], [], [], TICK)
            if has_signal:
                self._take_signal()
            else:
                self._check_launchers()
            self._check_siblings()
            self._idle += TICK
        self._exit_with_stack()

    def _take_signal(self) -> None:
        (number,) = os.read(self._signals, 1)
        if number == signal.SIGINT:
            self._interrupts += 1
        if number in STOPS:
            self._ask_to_stop(number, at_once=self._interrupts > 1)

    def _check_launchers(self) -> None:
        """The outer `deepspeed` process does not pass signals on, so its death is the only sign that it got one."""
        if self.stop in (0, PLANNED) and not all(map(_is_alive, self._launchers)):
            self._ask_to_stop(signal.SIGTERM, at_once=False)

    def _check_siblings(self) -> None:
        """Exit soon after another rank has died, since `deepspeed` would wait half a minute for each rank in turn."""
        if all(map(_is_alive, self._siblings)):
            return
        self._since_a_sibling_died += TICK
        if self._since_a_sibling_died > SECONDS_AFTER_A_SIBLINGS_DEATH:
            os._exit(1)

    def _exit_with_stack(self) -> None:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack = "".join(traceback.format_stack(frame))
        say(f"\nlongcarry: rank {self.rank} is stuck, for {self.hang_seconds:g} s (train.hang_minutes), at:\n{stack}")
        report("stuck", self.position())
        time.sleep(SECONDS_FOR_OTHER_STACKS)  # the launcher kills the other ranks as soon as this one exits
        os._exit(1)

    def _ask_to_stop(self, number: int, at_once: bool) -> None:
        if number != PLANNED:
            report("signalled", self.position())
        if at_once or (not self._guarding and number != PLANNED):
            os._exit(128 + number)
        if number == signal.SIGINT and self.rank == 0:
            say("\nsaving after this step; Ctrl-C again to quit without that")
        if self.stop in (0, PLANNED):
            self.stop = number


def _deepspeed_launchers() -> list[psutil.Process]:
    """The two processes of the `deepspeed` command above this rank, the inner one first. None under other launchers."""
    if "CROSS_RANK" not in os.environ:
        return []
    ancestors = psutil.Process().parents()[:2]
    return [process for process in ancestors if "deepspeed" in " ".join(process.cmdline()[:4])]


def _redirect_signals() -> int:
    """Have each signal's number written to a pipe, and return the end to read from.

    A Python handler would not do, because it runs only when the main thread is free.
    """
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in STOPS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, lambda *_: None)
    return reader


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
