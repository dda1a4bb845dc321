import json
import re
import shutil

import pytest

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config
from longcarry.launch.arguments import read_config
from longcarry.launch.cli import main
from longcarry.launch.corpora import open_corpora
from tests.data.support import json_lines, npy, numbered, shard, text_tar, write_tar
from tests.launch.ranks import board_points, column, start_training
from tests.launch.ranks import metrics as logged


@pytest.fixture
def mixed(tmp_path, config_file, monkeypatch):
    """Overrides that mix our shards, another tool's text, and windows."""
    monkeypatch.setenv("LONGCARRY_CACHE", str(tmp_path / "cache"))
    prose = text_tar(tmp_path / "prose.tar.gz", [f"line {n}" for n in range(30)])
    windows = write_tar(tmp_path / "windows.tar", [(f"{n}.npy", npy([n, 256, n, n, n])) for n in range(30)])
    train = {
        "main": {"path": f"{config_file.parent}/train", "weight": 2},
        "prose": str(prose),
        "windows": [str(windows)],
    }
    held_out = write_tar(tmp_path / "held-out.tar", [(f"{n}.npy", npy([n, 256, n, n, n])) for n in range(30, 40)])
    validation = {"main": f"{config_file.parent}/validation", "windows": str(held_out)}
    return [f"data.train={json.dumps(train)}", f"data.validation={json.dumps(validation)}", "data.tokenizer=bytes"]


def test_a_mixture_trains_resumes_reports_by_source_and_is_inspected(tmp_path, config_file, mixed, capsys):
    def train(name, *overrides):
        job = start_training(
            config_file, tmp_path / name, *mixed, *overrides, LONGCARRY_CACHE=f"{tmp_path}/cache"
        ).end()
        assert not job.failed, job.output
        return logged(tmp_path / name)

    def text(*arguments):
        capsys.readouterr()
        main(["inspect", *map(str, arguments)])
        return capsys.readouterr().out

    lines = train("run")
    run = tmp_path / "run"
    names = ("main", "prose", "windows")
    last = lines[-1]
    assert sum(last[f"data/tokens/{name}"] for name in names) == last["tokens"]
    assert last["data/epochs/windows"] == last["data/tokens/windows"] / 150
    for tag in (*(f"data/{what}/{name}" for what in ("tokens", "epochs") for name in names), "val/loss/windows"):
        assert board_points(run, tag.replace("/", "_", 1))[-1] == (6, pytest.approx(last[tag]))
    branch = train("branch", f"checkpoint.branch_from={run}/checkpoints/step-00000003")
    assert column(branch, "loss", "val/loss/main") == column(lines[3:], "loss", "val/loss/main")

    for step in (2, 5, 9):  # before the first checkpoint, after one, and yet to come
        from_the_start = text(config_file, *mixed, f"run_dir={tmp_path}/none", f"--step={step}")
        assert text(run, f"--step={step}") == from_the_start
    assert text(tmp_path / "branch", "--step=4") == text(run, "--step=4")
    with pytest.raises(SystemExit, match="was trained with other data, weights, lanes or seed"):
        text(run, "seed=1", "--step=2")


def test_sources_whose_tokenizers_differ_are_refused(tmp_path, config_file, mixed):
    bpe = shard(
        tmp_path / "bpe", json_lines(tmp_path / "a.jsonl", numbered(9)), "--train-tokenizer=260", tokenizer=None
    )
    for override, message in (
        (f"data.train.other={bpe}", "shard both alike"),
        (f"data.validation.other={bpe}", "shard both alike"),
        (f"data.train.windows={{path: {tmp_path}/windows.tar, tokenizer: {bpe}}}", "shard both alike"),
        (f"data.train.main.tokenizer={bpe}", "was made with the tokenizer bytes, not"),
        ("data.tokenizer=null", "hold text; name the tokenizer with data.tokenizer"),
    ):
        with pytest.raises(UserError, match=re.escape(message)):
            open_corpora(load_config(str(config_file), [*mixed, override]), tmp_path)


def test_held_out_tars_are_not_trained_on(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGCARRY_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    text_tar(tmp_path / "v/a.tar", "a")
    text_tar(tmp_path / "v/validation/a.tar.gz", "b")
    keys = ["data.validation=v/validation", "data.tokenizer=bytes"]
    open_corpora(load_config("tiny", ["data.train=v/*.tar", *keys]), tmp_path)
    with pytest.raises(UserError, match=r"data\.validation\.main is not held out.*FOLDER/\*\.tar"):
        open_corpora(load_config("tiny", ["data.train=v", *keys]), tmp_path)


def test_a_held_out_set_is_found_beside_its_shards_and_is_never_the_training_set(tmp_path):
    shards = shard(tmp_path / "shards", json_lines(tmp_path / "a.jsonl", numbered(200)), "--held-out=0.2")
    copy = shutil.copytree(shards, tmp_path / "copy")

    def held_out(*keys):
        sets = open_corpora(load_config("tiny", [f"data.train={shards}", *keys]), tmp_path)[1]
        return {name: str(corpus.folder) for name, corpus in sets.items()}

    assert held_out() == {"main": f"{shards}/validation"}
    assert held_out(f"data.validation={copy}/validation") == {"main": f"{copy}/validation"}
    for same in (shards, copy, f"{shards}/*.tar"):
        with pytest.raises(UserError, match=r"data\.validation\.main is not held out"):
            held_out(f"data.validation={same}")


def test_the_vocabularys_size_comes_from_the_shards(tmp_path, config_file, mixed):
    bpe = shard(
        tmp_path / "bpe", json_lines(tmp_path / "a.jsonl", numbered(900)), "--train-tokenizer=330", tokenizer=None
    )
    foreign = [f"data.train={tmp_path}/prose.tar.gz", f"data.tokenizer={bpe}"]
    for keys, size in (([], 320), ([f"data.train={bpe}"], 384), ([f"data.train={bpe}/*.tar"], 384), (foreign, 384)):
        assert read_config("tiny", ["model.vocab_size=null", *keys]).model.vocab_size == size
    assert read_config("tiny", [f"data.train={bpe}"]).model.vocab_size == 257


def test_the_order_of_sources_changes_no_share(tmp_path, config_file):
    def shares(order):
        weights = {"a": 0.1, "b": 0.2, "c": 0.7}
        train = {name: {"path": f"{config_file.parent}/train", "weight": weights[name]} for name in order}
        return [
            part.share
            for part in open_corpora(load_config("tiny", [f"data.train={json.dumps(train)}"]), tmp_path)[0].parts
        ]

    assert shares("abc") == shares("cba")


def test_the_ways_to_write_a_source(tmp_path, monkeypatch):
    def sources(*overrides):
        return load_config("tiny", overrides).data.absolute().train

    monkeypatch.chdir(tmp_path)
    assert sources("data.train=a")["main"].path == f"{tmp_path}/a"
    assert sources("data.train=[a, s3://b/c]")["main"].path == (f"{tmp_path}/a", "s3://b/c")
    assert sources("data.train.path=a", "data.train.field=body")["main"].field == "body"
    with pytest.raises(UserError, match="`field` is a key of a source; give `path` beside it"):
        sources("data.train={field: body}")


def test_yaml_as_people_save_it(tmp_path):
    text = (
        "base: tiny\n\ndata:\n  train:\n    網頁: {path: größer, weight: 1e-1}\n    code:\n      - a.tar\n      - b.tar"
    )
    loaded = []
    for content in ((text + "\n").encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")):
        (tmp_path / "a.yaml").write_bytes(content)
        loaded.append(load_config(str(tmp_path / "a.yaml")))
    assert loaded[0] == loaded[1] == loaded[2] and loaded[0].data.train["網頁"].weight == 0.1
