"""How the command ends when something ordinary goes wrong."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from longcarry.launch.cli import main
from tests.data.support import json_lines, refusal, shard

LONGCARRY = Path(sys.executable).with_name("longcarry")


@pytest.fixture
def show_step(tmp_path):
    shards = shard(tmp_path / "shards", json_lines(tmp_path / "a.jsonl", ["größer " * 9] * 99))
    return [LONGCARRY, "inspect", "tiny", f"data.train={shards}", f"run_dir={tmp_path / 'run'}", "--step=1"]


def test_a_closed_pipe_ends_a_command_quietly(show_step):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(show_step, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_any_other_broken_pipe_is_shown():
    fault = BrokenPipeError(errno.EPIPE, "between ranks")
    with mock.patch("longcarry.launch.commands.recall.run", side_effect=fault), pytest.raises(BrokenPipeError):
        main(["recall", "--out=unused"])


def test_text_that_the_locale_cannot_show_is_escaped(show_step):
    done = subprocess.run(show_step, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and rb"gr\xf6\xdfer" in done.stdout


def test_a_home_folder_without_its_slash(tmp_path):
    assert "there is no such user" in refusal("~no-such-user", json_lines(tmp_path / "a.jsonl", "a"))


@pytest.mark.parametrize("words", ["shard a", "recall", "export run", "convert model", "eval run --data shards"])
def test_no_output_goes_to_a_folder_named_after_a_url(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main([*words.split(), "--out", "s3://bucket/out"])
    assert "not a URL" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
