import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from longcarry.configs.errors import UserError
from longcarry.configs.output import filling
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from tests.data.support import contents
from tests.model.trained import SIZES, export
from tests.support import lively, shape

WRITERS = {
    "manifest.json": lambda out: write_shards([np.arange(9)] * 2, out, BYTES, shard_tokens=5),
    "config.json": lambda out: export(lively(shape(**SIZES)), out),
}


def die_at(move, write, out):
    """Is killed when it has moved so many files into `out`."""
    rename = Path.rename
    moved = []

    def counted(path, target):
        if len(moved) == move:
            os.kill(os.getpid(), signal.SIGKILL)
        moved.append(target)
        return rename(path, target)

    Path.rename = counted
    write(out)


def kill_while_writing(move, write, out):
    process = multiprocessing.get_context("fork").Process(target=die_at, args=(move, write, out))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("last", WRITERS)
def test_a_killed_command_can_be_run_again(tmp_path, last):
    write = WRITERS[last]
    write(tmp_path / "whole")
    expected = contents(tmp_path / "whole")
    for move in (0, 1, len(expected) - 1):
        kill_while_writing(move, write, out := tmp_path / str(move))
        assert not (out / last).exists()
        write(out)
        assert contents(out) == expected and not (out / ".partial").exists()


@pytest.mark.parametrize("theirs", ["notes", ".partial/notes"])
def test_a_file_that_came_since_is_never_cleared_away(tmp_path, theirs):
    write = WRITERS["manifest.json"]
    kill_while_writing(1, write, tmp_path)
    (tmp_path / theirs).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="is not an empty folder"):
        write(tmp_path)
    assert contents(tmp_path) == before


def test_a_command_that_is_at_work_keeps_its_folder(tmp_path):
    with filling(tmp_path, "a") as draft:
        (draft / "a").write_text("first")
        with pytest.raises(UserError, match="another command is writing"):
            WRITERS["manifest.json"](tmp_path)
    assert contents(tmp_path) == {"a": b"first"}
