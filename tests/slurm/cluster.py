"""A private SLURM cluster on loopback. Its node names resolve nowhere, and its GPUs are stand-ins."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path

import pytest

from longcarry.launch.runtime.environment import port_of_step
from tests.launch.ranks import HANG_SECONDS, reserved_port, wait_until
from tests.support import ROOT

SCRIPT = ROOT / "slurm/train.sbatch"
ON_CPUS = {
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}
NEEDS_SLURM = [
    pytest.mark.skipif(not (shutil.which("slurmd") or os.environ.get("CI")), reason="SLURM is not installed"),
    pytest.mark.xdist_group("slurm"),
]
NODES = ("alpha", "beta")
SPARE_NODE = "gamma"
MOST_JOBS = 64  # that one cluster can take in its life
MOST_STEPS = 8  # of one job, which has a step for each time that it is started


def log(folder, job):
    """What the job has printed so far."""
    path = folder / f"longcarry-{job}.log"
    return path.read_text() if path.exists() else ""


class Cluster:
    def __init__(self, folder, nodes):
        self.nodes = nodes
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, cwd=None, check=True, **environment):
        words = [str(word) for word in command]
        environment = self.environment | environment
        result = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=HANG_SECONDS)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout.strip()

    def submit(self, *arguments, cwd, **environment):
        return self.run("sbatch", "--parsable", *arguments, cwd=cwd, **environment)

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")

    def outcome(self, job):
        """Wait for the job to end, and return its last state."""
        endings = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
        wait_until(lambda: self.state(job) in endings, HANG_SECONDS, f"job {job}")
        return self.state(job)

    def times(self, job):
        """When the job began and ended, as strings that sort by time."""
        return self.run("squeue", "--noheader", "--states=all", "--format=%S %e", f"--jobs={job}").split()

    def wait_for_all_jobs(self):
        wait_until(lambda: not self.run("squeue", "--noheader"), HANG_SECONDS, "the jobs to end")

    def is_idle(self):
        """sinfo lists each node once for each of the two partitions."""
        states = self.run("sinfo", "--noheader", "--Node", "--format=%t", check=False).split()
        return states == ["idle"] * 2 * len(self.nodes)


def _claim_job_ids(stack):
    """The first of MOST_JOBS job ids whose ports are free, and which no other cluster of the tests will use.

    Under SLURM, longcarry derives the ranks' port from the ids of the job and the step. Two clusters that both counted
    their jobs from 1 would send their ranks to the same port. So a cluster listens on the port of the id before its
    first, as a lock. These ports lie below the range from which Linux assigns ports by itself.
    """
    for lock in range(0, 4096, MOST_JOBS + 1):
        jobs = range(lock + 1, lock + 1 + MOST_JOBS)
        with suppress(OSError):
            stack.enter_context(socket.create_server(("127.0.0.1", port_of_step(lock, 0))))
            for job, step in product(jobs, range(MOST_STEPS)):
                socket.create_server(("127.0.0.1", port_of_step(job, step))).close()
            return jobs.start
    raise OSError("no range of job ids has all of its ports free")


def _configure(folder, nodes, first_job_id):
    user = getpass.getuser()
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": reserved_port(),
        "FirstJobId": first_job_id,
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthInfo": f"socket={folder}/munge,cred_expire=5",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "GresTypes": "gpu",
        "SlurmdParameters": "config_overrides",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
        "ReturnToService": 2,
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for node in nodes:
        (folder / node).mkdir()
        port = reserved_port()
        lines.append(f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=16 Gres=gpu:2")
    lines.append("PartitionName=all Nodes=ALL Default=YES PriorityTier=1 GraceTime=60")
    lines.append("PartitionName=urgent Nodes=ALL PriorityTier=2")
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    for index, device in enumerate(("/dev/null", "/dev/zero")):
        (folder / f"gpu{index}").symlink_to(device)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")


@contextmanager
def started(nodes=NODES):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for a socket's path
        folder.chmod(0o755)
        _configure(folder, nodes, _claim_job_ids(stack))
        cluster = Cluster(folder, nodes)
        output = stack.enter_context((folder / "daemons.log").open("w"))

        def daemon(*command):
            process = subprocess.Popen(command, env=cluster.environment, stdout=output, stderr=output)
            stack.enter_context(process)
            stack.callback(process.terminate)

        cluster.run("mungekey", "--create", f"--keyfile={folder}/key")
        files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
        daemon("munged", "--foreground", "--force", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_until((folder / "munge").exists, HANG_SECONDS, "munged")
        daemon("slurmctld", "-D")
        for node in nodes:
            daemon("slurmd", "-D", "-N", node)
        wait_until(cluster.is_idle, HANG_SECONDS, "the nodes")
        try:
            yield cluster
        finally:
            cluster.run("scancel", f"--user={getpass.getuser()}")
            cluster.wait_for_all_jobs()
