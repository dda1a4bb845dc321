"""Real DeepSpeed ranks on the CPU, each a process of its own."""

import json
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.launch.preload"])
# Tests wait for conditions, never for a time. This limit only keeps a test that hangs from waiting for ever.
HANG_SECONDS = 400
_RESERVATIONS = []


class Job(NamedTuple):
    failed: bool
    output: str
    results: list
    statuses: list


def _reserve_a_port():
    """A socket that is bound and does not listen. While it is open, Linux assigns its port to nobody else.

    A server that is told the port can still listen on it, if it sets SO_REUSEADDR as torch, SLURM and TensorBoard do.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def reserved_port():
    """A port for a server that a test starts. It stays reserved for as long as this process lives."""
    reservation = _reserve_a_port()
    _RESERVATIONS.append(reservation)
    return reservation.getsockname()[1]


def _rank(folder, environment, function, arguments):
    import tests.launch.preload  # noqa: F401

    os.environ.update(environment)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also if the tests run under nohup
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    (folder / environment["RANK"]).write_bytes(pickle.dumps(function(*arguments)))


class Running:
    """Ranks that each call `function(*arguments)`. When one fails, `end` kills the others, as a launcher would."""

    def __init__(self, count, function, *arguments, **environment):
        self._reservation = _reserve_a_port()
        address, port = self._reservation.getsockname()
        environment |= {"WORLD_SIZE": str(count), "MASTER_ADDR": address, "MASTER_PORT": str(port)}
        self._scratch = tempfile.TemporaryDirectory()
        self._ended = None
        self._folder = Path(self._scratch.name)
        (self._folder / "log").touch()
        environments = [environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        self.ranks = [
            PROCESSES.Process(target=_rank, args=(self._folder, own, function, arguments), daemon=True)
            for own in environments
        ]
        for rank in self.ranks:
            rank.start()

    def output(self):
        return (self._folder / "log").read_text()

    def is_over(self):
        statuses = [rank.exitcode for rank in self.ranks]
        return any(statuses) or None not in statuses

    def end(self):
        self._ended = self._ended or self._end()
        return self._ended

    def _end(self):
        with self._scratch, self._reservation:
            try:
                wait_until(self.is_over, HANG_SECONDS, "the ranks")
                if not any(rank.exitcode == -signal.SIGKILL for rank in self.ranks):
                    # Rank 0 may be about to say why another rank has failed. Its next collective call would end it too.
                    self.ranks[0].join(HANG_SECONDS)
                statuses = [rank.exitcode for rank in self.ranks]
            finally:
                for rank in self.ranks:
                    rank.kill()
                    rank.join()
            files = [] if any(statuses) else [self._folder / str(rank) for rank in range(len(self.ranks))]
            return Job(any(statuses), self.output(), [pickle.loads(file.read_bytes()) for file in files], statuses)


def launch(count, function, *arguments, **environment):
    return Running(count, function, *arguments, **environment).end()


def wait_until(condition, seconds, what):
    """Poll `condition`. `seconds` is a limit for a hang, so it should be far more than a busy machine needs."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)


def _joined(function, *arguments):
    from longcarry.launch.engine.process_group import join
    from longcarry.launch.runtime.watchdog import Watchdog

    with join(Watchdog(int(os.environ["RANK"]), hang_minutes=5)) as ranks:
        return function(ranks, *arguments)


def on_ranks(count, function, *arguments, **environment):
    """Each rank's `function(ranks, *arguments)`."""
    job = launch(count, _joined, function, *arguments, **environment)
    assert not job.failed, job.output
    return job.results


def _command(arguments):
    from longcarry.launch.cli import main

    main(arguments)


def command(ranks, *arguments):
    """`longcarry` with these arguments, to its end."""
    return launch(ranks, _command, list(map(str, arguments)))


def start_training(config, run_dir, *overrides, ranks=1, **environment):
    return Running(ranks, _command, ["train", str(config), f"run_dir={run_dir}", *overrides], **environment)


def try_to_train(config, run_dir, *overrides, **options):
    return start_training(config, run_dir, *overrides, **options).end()


def train(config, run_dir, *overrides, ranks=1):
    """`longcarry train`. Returns the lines of metrics.jsonl."""
    job = try_to_train(config, run_dir, *overrides, ranks=ranks)
    assert not job.failed, job.output
    return metrics(run_dir)


def metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def column(lines, *names):
    return [line[name] for line in lines for name in names if name in line]


def steps_logged(run_dir):
    return (run_dir / "metrics.jsonl").read_bytes().count(b"\n") if (run_dir / "metrics.jsonl").exists() else 0


def board_points(run_dir, tag="train/loss"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(point.step, point.value) for point in EventAccumulator(str(run_dir / "tensorboard")).Reload().Scalars(tag)]
