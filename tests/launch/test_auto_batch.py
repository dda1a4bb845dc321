"""`train.micro_batch: auto`. test_layouts.py holds such a run to one plain process."""

import psutil

from longcarry.configs.load import load_config
from tests.launch.ranks import on_ranks, try_to_train

MIB = 2**20
WIDE = ["model.intermediate_size=2048", "data.chunk=512", "data.lanes=48", "train.micro_batch=auto"]


def resident():
    return psutil.Process().memory_info().rss


def choose_with_room(ranks, config_file, rooms):
    from longcarry.launch.engine.engine import Engine
    from longcarry.launch.trainer.auto_batch import USABLE, largest_layout
    from longcarry.model.block import Execution

    engine = Engine(load_config(str(config_file), WIDE), Execution(), 1, ranks)
    before = resident()
    limit = (before + rooms[ranks.rank]) / USABLE
    engine.config = load_config(str(config_file), [*WIDE, f"train.memory_gib={limit / 2**30}"])
    layout = largest_layout(engine)
    assert layout.rows == engine.rows
    return layout.rows, (resident() - before) / rooms[ranks.rank]


def test_all_ranks_take_the_size_that_the_fullest_has_room_for(config_file):
    (rows, _), (others_rows, share) = on_ranks(2, choose_with_room, config_file, [4000 * MIB, 600 * MIB])
    assert rows == others_rows and rows in (4, 6, 8, 12)  # those that need no filler among 24 lanes
    assert 0.4 < share < 1.1


def test_a_run_whose_one_lane_does_not_fit_is_refused(config_file, tmp_path):
    job = try_to_train(config_file, tmp_path, "train.micro_batch=auto", "train.memory_gib=0.1")
    assert job.failed and "one lane at a time takes" in job.output and "Traceback" not in job.output
