import shutil

import pytest

from tests.launch.fault_campaign import LAYOUTS
from tests.launch.ranks import (
    HANG_SECONDS,
    board_points,
    column,
    metrics,
    start_training,
    steps_logged,
    train,
    wait_until,
)
from tests.slurm.cluster import NEEDS_SLURM, NODES, ON_CPUS, SCRIPT, log, started
from tests.slurm.fault_campaign import campaign, stop_after
from tests.support import ON_GPU

CURVES = ("loss", "grad_norm", "val_loss")

pytestmark = NEEDS_SLURM


@pytest.fixture(scope="module")
def cluster():
    with started() as running:
        running.environment |= ON_CPUS
        yield running


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my runs; $HOME").mkdir()
    return tmp_path / "my runs; $HOME"


def submit_stand_ins(cluster, folder, script, *options):
    """A job on two nodes whose ranks each run this bash script in the place of longcarry."""
    (folder / "site.sh").write_text(f"container=(bash -c '{script}')\n")
    return cluster.submit("-N2", *options, SCRIPT, "tiny", cwd=folder, LONGCARRY_SITE=str(folder / "site.sh"))


def test_two_jobs_on_the_same_two_nodes_each_give_the_local_runs_losses(cluster, config_file, folder):
    shutil.copy(config_file, folder / "my config.yaml")
    stray = {"MASTER_PORT": "29500", "RANK": "0", "WORLD_SIZE": "1"}
    arguments = ["-N2", "--hold", SCRIPT, "my config.yaml", "train.zero=3"]
    jobs = {name: cluster.submit(*arguments, f"run_dir={name}", cwd=folder, **stray) for name in ("run a", "run b")}
    cluster.run("scontrol", "release", ",".join(jobs.values()))
    local = train(config_file, folder / "local", "train.zero=3", ranks=2)
    for name, job in jobs.items():
        assert cluster.outcome(job) == "COMPLETED", log(folder, job)
        assert "ranks: 2 on cpu" in log(folder, job) and "\r" not in log(folder, job)
        assert column(metrics(folder / name), *CURVES) == column(local, *CURVES)
    beginnings, endings = zip(*map(cluster.times, jobs.values()), strict=True)
    assert max(beginnings) < min(endings), "the jobs did not run at the same time"


def test_a_bare_srun_finds_its_ranks(cluster, config_file, folder):
    output = cluster.run("srun", "-N2", "longcarry", "train", config_file, "run_dir=run", "train.steps=1", cwd=folder)
    assert "ranks: 2 on cpu" in output
    assert len(metrics(folder / "run")) == 1


def test_doctor_under_srun_measures_each_node_and_the_link_between_them(cluster, folder):
    lines = cluster.run("srun", "-N2", "longcarry", "doctor", "tiny", cwd=folder).splitlines()
    for subject in ("matrix rate", "with a neighbour"):
        assert [node for line in lines for node in NODES if subject in line and node in line] == list(NODES)


@pytest.mark.skipif(ON_GPU, reason="CUDA starts here")
def test_a_job_whose_gpus_do_not_start_fails_and_names_the_node(cluster, config_file, folder):
    unset = ["env", "--unset=DS_ACCELERATOR", "sbatch", "--parsable"]
    job = cluster.run(*unset, "--nodelist=beta", "--gpus-per-node=1", SCRIPT, config_file, "run_dir=run", cwd=folder)
    assert cluster.outcome(job) == "FAILED"
    assert "not requeueing, as every rank has that fault" in log(folder, job)
    assert "CUDA does not start on beta" in log(folder, job) and not (folder / "run").exists()


def test_a_wrong_key_fails_the_job_with_its_name(cluster, folder):
    job = cluster.submit("-N2", SCRIPT, "tiny", "train.stepz=1", cwd=folder)
    assert cluster.outcome(job) == "FAILED"
    assert "did you mean train.steps?" in log(folder, job)


@pytest.mark.parametrize(
    ("request_", "tasks"),
    [
        ("-N2", ["alpha 8 ", "beta 8 "]),
        ("-N1 -w beta --ntasks-per-node=2 --cpus-per-task=5", ["beta 5 "] * 2),
        ("-N2 --gpus-per-node=2", ["alpha 4 0,1"] * 2 + ["beta 4 0,1"] * 2),
        ("-N1 -w alpha --gres=gpu:2 --cpus-per-gpu=7", ["alpha 7 0,1"] * 2),
        ("-N1 -w alpha --gpus-per-node=2 --ntasks-per-node=1 --cpus-per-task=12", ["alpha 6 0,1"] * 2),
        ("-N1 -w alpha --gpus-per-node=2 --mincpus=1", ["alpha 1 0,1"] * 2),
        ("-N1 -w alpha --ntasks=2 --gpus-per-task=1 --cpus-per-task=4", ["alpha 4 0", "alpha 4 1"]),
    ],
)
def test_each_gpu_gets_a_rank_and_each_rank_its_cpus(cluster, folder, request_, tasks):
    """Through the site file, whose container here only reports what it is given."""
    report = 'echo "$SLURMD_NODENAME $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES|$MASTER_ADDR $MODULE $0 $*"'
    (folder / "site.sh").write_text(f"export MODULE=loaded\ncontainer=(bash -c '{report}')\n")
    job = cluster.submit(*request_.split(), SCRIPT, "tiny", cwd=folder, LONGCARRY_SITE=str(folder / "site.sh"))
    assert cluster.outcome(job) == "COMPLETED", log(folder, job)
    assert sorted(log(folder, job).splitlines()) == [f"{task}|127.0.0.1 loaded longcarry train tiny" for task in tasks]


@pytest.mark.thorough
def test_one_job_lives_through_its_time_limit_a_forced_requeue_preemption_and_a_dead_node(cluster, config_file, folder):
    """The run is endless, so that it cannot finish before the last fault, however fast the machine is."""
    options = ["train.steps=1e5", "eval.every=40", "checkpoint.every=30"]
    job = cluster.submit("-N2", SCRIPT, config_file, "run_dir=run", *options, cwd=folder)

    def in_life(number, act):
        wait_until(lambda: len(lives()) == number and "\nstep " in lives()[-1], HANG_SECONDS, f"life {number}")
        act()

    def lives():
        return log(folder, job).split("\nparameters: ")[1:]

    def kill_a_node():
        cluster.run("scontrol", "update", "NodeName=beta", "State=DOWN", "Reason=test")
        cluster.run("scontrol", "update", "NodeName=beta", "State=RESUME")

    in_life(1, lambda: cluster.run("scancel", "--batch", "--signal=USR1", job))  # what the time limit sends
    in_life(2, lambda: cluster.run("scontrol", "requeue", job))
    in_life(3, lambda: cluster.submit("-N2", "--exclusive", "--partition=urgent", "--wrap=true", cwd=folder))
    in_life(4, kill_a_node)
    in_life(5, lambda: stop_after(80, folder / "run"))
    assert cluster.outcome(job) == "COMPLETED", log(folder, job)
    steps = steps_logged(folder / "run")
    unbroken = start_training(config_file, folder / "local", *options, ranks=2)
    stop_after(steps, folder / "local")
    assert not unbroken.end().failed
    assert len(lives()) == 5
    assert "requeueing, before the time limit" in lives()[0] and "as the job was preempted" in lives()[2]
    assert all("and saved step" in life for life in lives()[:3])
    assert column(metrics(folder / "run"), "step", *CURVES) == column(
        metrics(folder / "local")[:steps], "step", *CURVES
    )
    assert board_points(folder / "run") == board_points(folder / "local")[:steps]


def test_a_short_fault_campaign(tmp_path):
    assert campaign(["kill one"], LAYOUTS[0], 0, tmp_path).total() == 1


def test_a_cancelled_job_saves_and_is_not_requeued(cluster, config_file, folder):
    job = cluster.submit("-N2", SCRIPT, config_file, "run_dir=run", "train.steps=1e5", cwd=folder)
    wait_until(lambda: steps_logged(folder / "run"), HANG_SECONDS, "a step")
    cluster.run("scancel", job)
    assert cluster.outcome(job) == "CANCELLED"
    assert (folder / f"run/checkpoints/step-{steps_logged(folder / 'run'):08d}").exists(), log(folder, job)


def wait_for_a_requeue_and_cancel(cluster, job):
    wait_until(lambda: "Restarts=1" in cluster.run("scontrol", "show", "job", job), HANG_SECONDS, "the requeue")
    cluster.run("scancel", job)


def test_the_time_limits_own_warning_requeues(cluster, config_file, folder):
    job = cluster.submit("-N2", "--time=60", SCRIPT, config_file, "run_dir=run", "train.steps=1e5", cwd=folder)
    wait_until(lambda: steps_logged(folder / "run"), HANG_SECONDS, "a step")
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=10")  # The warning is due 10 minutes before the end.
    wait_for_a_requeue_and_cancel(cluster, job)
    assert "and saved step" in log(folder, job) and "requeueing, before the time limit" in log(folder, job)


@pytest.mark.thorough
def test_a_job_with_a_time_limit_of_one_minute_is_warned_and_requeued(cluster, folder):
    """The warning comes after half of the time. The ranks are stand-ins, because real ones might still be starting."""
    rank = 'trap "echo saved; exit 0" USR1; while :; do sleep 1 & wait; done'  # the signal may end `sleep` first
    job = submit_stand_ins(cluster, folder, rank, "--time=1")
    wait_for_a_requeue_and_cancel(cluster, job)
    assert log(folder, job).count("saved") == 2 and "requeueing, before the time limit" in log(folder, job)


@pytest.mark.thorough
def test_ranks_that_hang_through_the_warning_are_requeued_before_the_time_limit(cluster, folder):
    rank = 'trap "" USR1; echo "longcarry-report: started 0 alpha 5" >&2; sleep 600'
    job = submit_stand_ins(cluster, folder, rank, "--time=1")
    wait_for_a_requeue_and_cancel(cluster, job)
    assert "requeueing, as the ranks have not stopped" in log(folder, job)


def test_after_a_sigterm_the_ranks_have_time_to_save(cluster, folder):
    rank = 'trap "sleep 4; echo saved; exit" TERM; echo ready; while :; do sleep 1 & wait; done'
    job = submit_stand_ins(cluster, folder, rank)
    wait_until(lambda: log(folder, job).count("ready") == 2, HANG_SECONDS, "the ranks")
    cluster.run("scancel", job)
    assert cluster.outcome(job) == "CANCELLED" and log(folder, job).count("saved") == 2, log(folder, job)
