"""Real DeepSpeed ranks on the CPU, each a process of its own."""

import json
import multiprocessing
import os
import pickle
import socket
import tempfile
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.launch.preload"])
HANG_SECONDS = 400


class Job(NamedTuple):
    failed: bool
    output: str
    results: list


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _rank(folder, environment, function, arguments):
    import tests.launch.preload  # noqa: F401

    os.environ.update(environment)
    log = os.open(folder / "log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    (folder / environment["RANK"]).write_bytes(pickle.dumps(function(*arguments)))


def launch(count, function, *arguments):
    """As a launcher does: when one rank fails, the others are killed."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "log").touch()
        environments = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        ranks = [PROCESSES.Process(target=_rank, args=(folder, own, function, arguments)) for own in environments]
        try:
            for rank in ranks:
                rank.start()
            while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
                if any(rank.exitcode for rank in ranks):
                    break
                assert wait(running, HANG_SECONDS), f"the ranks hang:\n{(folder / 'log').read_text()}"
            failed = any(rank.exitcode for rank in ranks)
            if failed:
                ranks[0].join(1)  # it may be about to say why
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        results = [] if failed else [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(count)]
        return Job(failed, (folder / "log").read_text(), results)


def _joined(function, *arguments):
    from longcarry.launch.trainer.ranks import join

    with join() as ranks:
        return function(ranks, *arguments)


def on_ranks(count, function, *arguments):
    """Each rank's `function(ranks, *arguments)`."""
    job = launch(count, _joined, function, *arguments)
    assert not job.failed, job.output
    return job.results


def _command(arguments):
    from longcarry.launch.cli import main

    main(arguments)


def try_to_train(config, run_dir, *overrides, ranks=1):
    return launch(ranks, _command, ["train", str(config), f"run_dir={run_dir}", *overrides])


def train(config, run_dir, *overrides, ranks=1):
    """`longcarry train`. Returns the lines of metrics.jsonl."""
    job = try_to_train(config, run_dir, *overrides, ranks=ranks)
    assert not job.failed, job.output
    return metrics(run_dir)


def metrics(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def column(lines, *names):
    return [line[name] for line in lines for name in names if name in line]
