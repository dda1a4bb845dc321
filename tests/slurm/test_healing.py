"""When train.sbatch requeues, and which node it avoids. The jobs run side by side, on two of three nodes each."""

import re
import shlex
import sys

import pytest

from tests.slurm.cluster import NEEDS_SLURM, NODES, SCRIPT, SPARE_NODE, log, started
from tests.support import ROOT

pytestmark = NEEDS_SLURM

# The fault of each start, and sbatch's options. All jobs have train.max_restarts=1.
JOBS = {
    "killed": ("SIGKILL none", ""),
    "hung": ("hang none", ""),
    "unfit": ("unfit none", ""),
    "stale file": ("stale none", ""),
    "outage": ("outage none", ""),
    "its peer died first": ("raise-late none", ""),
    "network": ("network none", ""),
    "no spare node": ("SIGKILL none", f"--exclude={SPARE_NODE}"),
    "required node": ("SIGKILL none", f"--nodelist={','.join(NODES)}"),
    "one node": ("SIGKILL none", f"--nodes=1 --exclude={SPARE_NODE}"),
    "always": ("raise", ""),
    "progress": ("save+SIGKILL SIGKILL none", ""),
    "refused": ("refuse", ""),
    "too large": ("too-large", ""),
    "terminated": ("SIGTERM", ""),
    "unfit everywhere": ("all-unfit", ""),
    "unfit and needed": ("unfit", f"--exclude={SPARE_NODE}"),
}


class Ended:
    def __init__(self, cluster, folder, job):
        self.state = cluster.outcome(job)
        self.log = log(folder, job)
        record = cluster.run("scontrol", "show", "job", job)
        self.restarts = int(re.search(r"Restarts=(\d+)", record)[1])
        excluded = re.search(r"ExcNodeList=(\S+)", record)[1]
        self.excluded = set(excluded.split(",")) - {"(null)"}
        assert "longcarry-report" not in self.log and not any(folder.glob(f".longcarry-{job}.*"))

    def node(self, start, rank):
        return re.search(rf"start {start}: rank {rank} is on (\w+)", self.log)[1]


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my runs")
    container = shlex.join([sys.executable, str(ROOT / "tests/slurm/faulty_rank.py")])
    (folder / "site.sh").write_text(f"container=({container})\n")
    with started([*NODES, SPARE_NODE]) as cluster:
        jobs = {}
        for name, (faults, options) in JOBS.items():
            request = ["--nodes=2", "--ntasks=2", "--mincpus=1", *options.split()]
            arguments = [*request, SCRIPT, "tiny", "train.max_restarts=1"]
            jobs[name] = cluster.submit(*arguments, cwd=folder, FAULTS=faults, LONGCARRY_SITE=str(folder / "site.sh"))
        yield lambda name: Ended(cluster, folder, jobs[name])


@pytest.mark.parametrize("name", ["killed", "hung", "unfit", "stale file", "outage", "its peer died first"])
def test_the_job_goes_on_without_the_node_at_fault(ended, name):
    job = ended(name)
    assert (job.state, job.restarts, job.excluded) == ("COMPLETED", 1, {job.node(0, 1)}), job.log
    assert job.node(0, 1) not in (job.node(1, 0), job.node(1, 1))


@pytest.mark.parametrize(
    ("name", "excluded"), [("network", set()), ("no spare node", {SPARE_NODE}), ("required node", set())]
)
def test_the_job_keeps_a_node_that_is_innocent_or_needed(ended, name, excluded):
    job = ended(name)
    assert (job.state, job.restarts, job.excluded) == ("COMPLETED", 1, excluded), job.log


def test_the_users_own_exclusions_stay(ended):
    job = ended("one node")
    assert (job.state, job.excluded) == ("COMPLETED", {SPARE_NODE, job.node(0, 1)}), job.log


def test_a_job_that_never_reaches_its_run_folder_ends_at_the_limit(ended):
    job = ended("always")
    assert (job.state, job.restarts) == ("FAILED", 1), job.log
    assert "train.max_restarts=1 without" in job.log and job.log.count("ImportError: a broken library") == 2


def test_a_checkpoint_renews_the_limit_and_the_newest_fault_takes_the_spare_node(ended):
    job = ended("progress")
    assert (job.state, job.restarts, job.excluded) == ("COMPLETED", 2, {job.node(1, 1)}), job.log


@pytest.mark.parametrize("name", ["refused", "too large", "terminated", "unfit everywhere", "unfit and needed"])
def test_what_another_try_cannot_mend_is_not_retried(ended, name):
    job = ended(name)
    assert (job.state, job.restarts) == ("FAILED", 0), job.log
