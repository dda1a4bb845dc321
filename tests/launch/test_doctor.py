"""`longcarry doctor`. test_launchers.py and tests/slurm start it under deepspeed and srun."""

import os
from collections import Counter
from unittest import mock

import pytest

from longcarry.kernels.backends import PORTABLE
from longcarry.launch.diagnosis.table import Findings, rows_of, show
from tests.launch.ranks import command, launch


def rows_about(subject, output):
    return [line.split(subject)[1].split() for line in output.splitlines() if subject in line]


def test_alone_it_checks_each_kernel_and_leaves_nothing_behind(tmp_path):
    job = command(1, "doctor", "small", "data.chunk=256", f"run_dir={tmp_path}/runs/new")
    assert not job.failed, job.output
    for subject in ("Numba window_attention", "Numba rms_norm", "Numba swiglu", "run folder is shared"):
        assert rows_about(subject, job.output) == [["all", "ok"]]
    assert job.output.endswith("odd nodes: none\n")
    assert list(tmp_path.iterdir()) == []


def on_three_nodes_of_which_one_is_broken(run_dir):
    from longcarry.launch.cli import main
    from longcarry.launch.diagnosis import examine, folder

    rank = int(os.environ["RANK"])
    os.environ["SLURMD_NODENAME"] = ["alpha", "alpha", "beta", "gamma"][rank]
    factor = 2 if rank == 2 else 1
    kernels = PORTABLE._replace(swiglu=lambda gate, up: factor * PORTABLE.swiglu(gate, up))
    mock.patch.object(examine, "kernels_named", return_value=kernels).start()
    if rank == 2:
        mock.patch.object(folder, "write_durably", side_effect=FileNotFoundError).start()
    with pytest.raises(SystemExit) as stopped:
        main(["doctor", "tiny", f"run_dir={run_dir}"])
    return stopped.value.code


def test_it_names_the_broken_node_and_measures_every_link(tmp_path):
    job = launch(4, on_three_nodes_of_which_one_is_broken, tmp_path)
    assert job.results == [1] * 4, job.output
    faults = [line.split() for line in job.output.splitlines() if line.startswith("FAULT")]
    assert [words[2] if words[2] == "swiglu" else words[1] for words in faults] == ["swiglu", "run"]
    assert all("beta" in words and "alpha" not in words and "gamma" not in words for words in faults)

    def measured(subject):
        return {row[0]: float(row[1]) > 0 for row in rows_about(subject, job.output)}

    assert measured("within the node, GB/s") == {"alpha": True}
    for subject in ("GFLOP/s", "with a neighbour, GB/s", "over the job, GB/s"):
        assert measured(subject) == {"alpha": True, "beta": True, "gamma": True}


def test_the_table_names_a_node_with_other_software_and_one_with_a_slow_rank():
    findings = [Findings(rank, f"node{rank // 2}", {"driver": "580"}, {}, {"rate": 700 + rank}) for rank in range(8)]
    findings[0].facts["driver"] = findings[1].facts["driver"] = "570"
    findings[5].speeds["rate"] = 350
    rows = rows_of(findings)
    assert [(row.nodes, row.result) for row in rows if row.is_fault] == [("node0", "570")]
    assert "704 350 (slow: rank 5; the median is 703)" in show(rows)
    assert show(rows).endswith("odd nodes: node0, node2")
    assert [(row.nodes, row.result) for row in rows_of(findings[:4]) if row.is_fault] == [
        ("node0", "570"),
        ("node1", "580"),
    ]


@pytest.mark.parametrize("count", range(1, 8))
def test_each_node_meets_both_neighbours_and_one_at_a_time(count):
    from longcarry.launch.diagnosis.rates import rounds_of_neighbours

    rounds = [[node for pair in pairs for node in pair] for pairs in rounds_of_neighbours(count)]
    assert all(len(nodes) == len(set(nodes)) for nodes in rounds)
    meetings = Counter(node for nodes in rounds for node in nodes)
    assert [meetings[node] for node in range(count)] == [min(2, count - 1)] * count
