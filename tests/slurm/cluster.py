"""A private SLURM cluster of two nodes on loopback. Its node names resolve nowhere, and its GPUs are stand-ins."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.launch.ranks import free_port, wait_until

NODES = ("alpha", "beta")


class Cluster:
    def __init__(self, folder):
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, cwd=None, check=True, **environment):
        options = {"capture_output": True, "text": True, "timeout": 300, "env": self.environment | environment}
        result = subprocess.run(list(map(str, command)), cwd=cwd, **options)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout.strip()

    def submit(self, *arguments, cwd, **environment):
        return self.run("sbatch", "--parsable", *arguments, cwd=cwd, **environment)

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")

    def outcome(self, job):
        wait_until(lambda: self.state(job) in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), 300, f"job {job}")
        return self.state(job)


def _configure(folder):
    user, host = getpass.getuser(), socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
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
    for node in NODES:
        (folder / node).mkdir()
        lines.append(f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=16 Gres=gpu:2")
    lines.append("PartitionName=all Nodes=ALL Default=YES PriorityTier=1 GraceTime=60")
    lines.append("PartitionName=urgent Nodes=ALL PriorityTier=2")
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    for index, device in enumerate(("/dev/null", "/dev/zero")):
        (folder / f"gpu{index}").symlink_to(device)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1] Flags=nvidia_gpu_env\n")


@contextmanager
def started():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for a socket's path
        folder.chmod(0o755)
        _configure(folder)
        cluster, log = Cluster(folder), stack.enter_context((folder / "daemons.log").open("w"))

        def daemon(*command):
            process = subprocess.Popen(command, env=cluster.environment, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.terminate)

        cluster.run("mungekey", "--create", f"--keyfile={folder}/key")
        files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
        daemon("munged", "--foreground", "--force", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_until((folder / "munge").exists, 20, "munged")
        daemon("slurmctld", "-D")
        for node in NODES:
            daemon("slurmd", "-D", "-N", node)
        wait_until(lambda: cluster.run("sinfo", "-hN", "-o%t", check=False).split() == ["idle"] * 4, 60, "nodes")
        try:
            yield cluster
        finally:
            cluster.run("scancel", f"--user={getpass.getuser()}")
            wait_until(lambda: not cluster.run("squeue", "--noheader"), 60, "the jobs to end")
