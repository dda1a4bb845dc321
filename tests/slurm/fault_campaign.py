"""One sbatch command lives through crashes and hangs, and must give the losses of the unbroken run, bit for bit."""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tests.launch.fault_campaign import CURVES, Layout, checkpoints
from tests.launch.ranks import HANG_SECONDS, board_points, column, metrics, start_training, steps_logged, wait_until
from tests.runs import write_run
from tests.slurm.cluster import NODES, ON_CPUS, SCRIPT, SPARE_NODE, log, started

FAULTS = {"kill one": signal.SIGKILL, "segmentation fault": signal.SIGSEGV, "hang": signal.SIGSTOP}
# Each rank notes its process and its node, where a container would start. It leaves no core file.
SITE = """container=(bash -c 'ulimit -c 0; echo "$$ $SLURMD_NODENAME" > "rank-$SLURM_PROCID"; exec "$@"' rank)\n"""


def stop_after(steps: int, run_dir: Path) -> None:
    wait_until(lambda: steps_logged(run_dir) >= steps, HANG_SECONDS, f"step {steps}")
    (run_dir / "STOP").touch()


def campaign(faults: Sequence[str], layout: Layout, seed: int, folder: Path) -> Counter[str]:
    """The run is endless until it is stopped, so that it cannot finish before the last fault."""
    config = write_run(folder)
    chance = random.Random(seed)
    options = [*layout.overrides, "train.steps=1e5", "eval.every=10", f"train.max_restarts={len(faults)}"]
    if "hang" in faults:
        options.append("train.hang_minutes=1.5")  # which must be enough for the imports
    (folder / "site.sh").write_text(SITE)
    with started([*NODES, SPARE_NODE]) as cluster:
        arguments = ["--nodes=2", f"--ntasks={layout.ranks}", SCRIPT, config, "run_dir=run", *options]
        job = cluster.submit(*arguments, cwd=folder, LONGCARRY_SITE=str(folder / "site.sh"), **ON_CPUS)

        def wait_for_a_step(life: int) -> list[list[str]]:
            """Returns each rank's process and node."""

            def has_stepped() -> bool:
                assert cluster.state(job) != "FAILED", log(folder, job)
                lives = log(folder, job).split("\nparameters: ")[1:]
                return len(lives) > life and "\nstep " in lives[life]

            wait_until(has_stepped, HANG_SECONDS, f"a step after {life} faults")
            return [(folder / f"rank-{rank}").read_text().split() for rank in range(layout.ranks)]

        ranks = wait_for_a_step(0)
        for life, fault in enumerate(faults, 1):
            wait_until(lambda: checkpoints(folder / "run"), HANG_SECONDS, "a checkpoint")
            time.sleep(chance.uniform(0, 3))  # this only chooses the moment
            process, victims_node = chance.choice(ranks)
            os.kill(int(process), FAULTS[fault])
            ranks = wait_for_a_step(life)
            if fault != "hang":  # a rank that is stopped inside a collective is not behind the others
                assert victims_node not in [node for _, node in ranks], log(folder, job)
        stop_after(steps_logged(folder / "run") + 10, folder / "run")
        assert cluster.outcome(job) == "COMPLETED", log(folder, job)
        assert log(folder, job).count("resuming from") >= len(faults), log(folder, job)

    steps = steps_logged(folder / "run")
    unbroken = start_training(config, folder / "unbroken", *options, ranks=layout.ranks)
    stop_after(steps, folder / "unbroken")
    assert not unbroken.end().failed, unbroken.end().output
    expected = metrics(folder / "unbroken")[:steps]
    assert column(metrics(folder / "run"), "step", *CURVES) == column(expected, "step", *CURVES)
    assert board_points(folder / "run") == board_points(folder / "unbroken")[:steps]
    print(f"{layout}, under SLURM: {steps} steps are the same to the bit", flush=True)
    return Counter(f"{fault}, under SLURM" for fault in faults)
