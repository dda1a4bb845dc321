"""The choice among rival kernels, on real ranks. Their candidates are made up, and say how long they take."""

import json
from unittest import mock

import pytest

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config
from longcarry.kernels import candidates
from longcarry.kernels.backends import PORTABLE
from longcarry.launch.runtime import device_choice
from tests.launch.ranks import on_ranks


def choice(ranks, config, seconds, gpus="H100", wrong_on=None):
    """`seconds` has each candidate's time on each rank. "a" is wrong on the rank `wrong_on`."""
    called = []

    def candidate(name):
        factor = 1.1 if (name, ranks.rank) == ("a", wrong_on) else 1

        def attend(q, k, v, mask, softcap):
            called.append(name)
            return PORTABLE.window_attention.attend(q, k, factor * v, mask, softcap)

        return PORTABLE.window_attention._replace(attend=attend)

    def timed(function):
        function()
        return seconds[called[-1]][ranks.rank]

    mock.patch.object(device_choice, "candidates", return_value={name: candidate(name) for name in seconds}).start()
    mock.patch.object(candidates, "gpu_seconds", timed).start()
    try:
        chosen = device_choice.choose(config, gpus, False, ranks)
    except UserError as error:
        return str(error)
    if ranks.is_first:
        device_choice.keep_for_run(config.run_folder, gpus, chosen)
    return chosen["window_attention"], bool(called)


@pytest.fixture
def run(config_file, tmp_path):
    def on_node(node, name, *arguments):
        config = load_config(str(config_file), [f"run_dir={tmp_path / name}"])
        first, second = on_ranks(2, choice, config, *arguments, TRITON_CACHE_DIR=str(tmp_path / node))
        assert first == second
        return first

    return on_node


def test_the_slowest_rank_decides_and_a_wrong_candidate_is_out(run):
    assert run("node 1", "one", {"a": [1, 9], "b": [5, 4], "c": [8, 2]}) == ("b", True)
    assert run("node 2", "two", {"a": [1, 1], "b": [5, 4], "c": [3, 2]}, "H100", 1) == ("c", True)
    assert "no candidate for window_attention" in run("node 3", "three", {"a": [1, 1]}, "H100", 0)


def test_a_node_remembers_and_a_run_keeps_its_choice_on_each_kind_of_gpu(run, tmp_path):
    a_wins = {"a": [1, 1], "b": [2, 2]}
    b_wins = {"a": [2, 2], "b": [1, 1]}
    assert run("node 1", "one", a_wins) == ("a", True)
    assert run("node 1", "two", b_wins) == ("a", False)
    assert run("node 2", "one", b_wins) == ("a", False)
    assert run("node 1", "one", b_wins, "A100") == ("b", True)
    kept = json.loads((tmp_path / "one/kernels.json").read_text())
    assert kept == {"H100": {"window_attention": "a"}, "A100": {"window_attention": "b"}}
    assert run("node 1", "one", {"b": [2, 2], "c": [1, 1]}) == ("c", True)  # a later release no longer has "a"


def test_a_damaged_record_is_named(run, tmp_path):
    (tmp_path / "one").mkdir()
    (tmp_path / "one/kernels.json").write_text("{")
    assert "kernels.json is damaged" in run("node 1", "one", {"a": [1, 1]})
