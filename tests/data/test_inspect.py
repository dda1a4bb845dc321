import json
import os
import re
import shutil
import zlib
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from longcarry.configs.load import load_config
from longcarry.data.loader.batches import batches, pack
from longcarry.data.loader.lanes import Lane
from longcarry.data.loader.layout import assign_lanes
from longcarry.data.loader.replay import FirstVersionLane
from longcarry.launch.checkpoint.format import RECORD, Record, folder_name, lane_file
from longcarry.launch.checkpoint.stream import stream_of
from longcarry.launch.cli import main
from longcarry.launch.corpora import open_corpora
from tests.data.support import flip, json_lines, npy, numbered, shard, text_tar, texts, write_tar


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        capsys.readouterr()
        main(["inspect", *map(str, arguments)])
        return capsys.readouterr().out

    return run


@pytest.fixture
def ours(tmp_path):
    return shard(tmp_path / "ours", json_lines(tmp_path / "a.jsonl", numbered(40)), "--shard-tokens=700")


def test_counts_and_a_histogram(tmp_path, inspect):
    lengths = [1, 2, 9, 9, 9]
    out = shard(tmp_path / "out", json_lines(tmp_path / "a.jsonl", ["a" * length for length in lengths]))
    printed = inspect(out)
    assert "5 documents, 35 tokens, 1 shards" in printed and "longest 10" in printed and "is intact" in printed
    rows = re.findall(r"(\d+) to (\d+) +(\d+) +([\d.]+)%", printed)
    assert rows == [("2", "3", "2", "14.3"), ("4", "7", "0", "0.0"), ("8", "15", "3", "85.7")]
    printed = inspect(text_tar(tmp_path / "a.tar.gz", ["a" * length for length in lengths]), "--tokenizer=bytes")
    assert "5 documents, about 35 tokens" in printed and "from .txt members" in printed and "is intact" in printed


@pytest.mark.parametrize(("file", "offset"), [("tar", 640), ("tar", 3), ("tar", -1), ("index.npy", -3)])
def test_every_damaged_shard_is_named(ours, inspect, file, offset):
    for number in (0, 2):
        flip(ours / f"shard-00000{number}.{file}", offset)
    assert "integrity" not in inspect(ours, "--quick")
    with pytest.raises(SystemExit) as refusal:
        inspect(ours)
    assert set(re.findall(r"shard-\d+", str(refusal.value))) == {"shard-000000", "shard-000002"}


def test_cut_shards_hide_neither_each_other_nor_other_damage(ours, inspect):
    for name in ("shard-000000.tar", "shard-000002.index.npy"):
        os.truncate(ours / name, 150)
    flip(ours / "shard-000001.tar", 640)
    for arguments, named in (([ours], "012"), (["tiny", f"data.train={ours}", "--quick"], "02")):
        with pytest.raises(SystemExit) as refusal:
            inspect(*arguments)
        assert re.findall(r"shard-00000(\d).*", str(refusal.value)) == list(named)


@pytest.fixture
def config(tmp_path, ours):
    write_tar(tmp_path / "windows.tar", [(f"{n}.npy", npy([*b"tail", 256, *f"head {n}".encode()])) for n in range(9)])
    text_tar(tmp_path / "prose.tar", numbered(20, "prose"))
    train = {"ours": str(ours)} | {name: str(tmp_path / f"{name}.tar") for name in ("prose", "windows")}
    data = {"train": train, "tokenizer": "bytes", "lanes": 3, "chunk": 40, "chunks_per_step": 2, "ramp": [[2, 1]]}
    path = tmp_path / "a.yaml"
    path.write_text(json.dumps({"base": "tiny", "run_dir": f"{tmp_path}/run", "data": data}))
    return path


@pytest.mark.parametrize("step", [1, 3, 40])
def test_a_steps_text_is_the_trainers_batch(config, inspect, tmp_path, step):
    loaded = load_config(str(config))
    stream = batches(open_corpora(loaded, tmp_path)[0], loaded.data, loaded.seed, assign_lanes(3, 3, 0, 1), {})
    (chunks,) = next(islice(stream, step - 1, None)).groups
    for lane in range(3):
        expected = "".join(
            "⟦start⟧" * int(start) + ("⟦EOS⟧" if token == 256 else chr(token)) + "⟦masked⟧" * int(target < 0)
            for micro in chunks
            for token, start, target in zip(*(part[lane] for part in micro), strict=True)
        )
        printed = inspect(config, "--step", step, "--lane", lane)
        assert re.sub(r"⟦(step|continued).*?⟧|\n", "", re.sub(r"⟦start:.*?⟧", "⟦start⟧", printed)) == expected
        assert printed in inspect(config, "--step", step)


def pretend_to_train(config, step, origin=None, dealing=2):
    """Leaves a checkpoint of the data's side of a run, with lanes that went on from `origin`, and logs each step.

    Returns what a later call takes as its `origin`, and the last lane's text by step.
    """
    run = Path(config.run_dir)
    mixture = open_corpora(config, Path())[0]
    stream = stream_of(config, mixture).model_copy(update={"dealing": dealing})
    before, tokens, then, saved = origin or (0, 0, None, None)
    lanes = []
    for lane in range(stream.lanes):
        cursor = (
            then.convert_cursor([place[:4] if then.dealing == 1 else place for place in saved[lane]], stream)
            if then and then.has_same_lanes_and_seed(stream)
            else None
        )
        lanes.append((Lane if dealing == 2 else FirstVersionLane)(mixture, lane, stream.lanes, stream.seed, cursor))
    log = run / "metrics.jsonl"
    lines = (
        [line for line in log.read_text().splitlines() if json.loads(line)["step"] <= before] if log.exists() else []
    )
    text = {}
    for done in range(before + 1, step + 1):
        text[done] = "".join(
            chr(token) for token in pack(lanes, len(lanes), config.data.chunk).tokens[-1] if token != 256
        )
        tokens += config.data.chunk * len(lanes)
        taken = sum(place.taken for lane in lanes for place in lane.cursor)
        marks = {"dealing": 2} if dealing == 2 else {}
        lines.append(json.dumps({"step": done, "tokens": tokens, "data/tokens/all": taken} | marks))
    folder = run / "checkpoints" / folder_name(step)
    (folder / "lanes").mkdir(parents=True)
    checksums = {}
    for lane in lanes:
        content = save({"cursor": np.array([place if dealing == 2 else place[:4] for place in lane.cursor])})
        (folder / lane_file(lane.lane)).write_bytes(content)
        checksums[lane_file(lane.lane)] = zlib.crc32(content)
    fields = {"optimizer": "", "updates": {}, "recent_losses": [], "milestone": False, "model": config.model}
    fields |= {"branched_from": config.checkpoint.branch_from, "crc32": checksums}
    record = Record(step=step, tokens=tokens, tokenizer=mixture.tokenizer, stream=stream, **fields)
    (folder / RECORD).write_bytes(record.to_bytes())
    log.write_text("".join(line + "\n" for line in lines))
    return (step, tokens, stream, [lane.cursor for lane in lanes]), text


ONE_CHUNK = "data={lanes: 2, chunks_per_step: 1, ramp: []}"


@pytest.fixture
def shown(config, inspect):
    def last_lanes_text(step, *keys):
        lane = load_config(str(config), keys).data.lanes - 1
        return re.sub(r"⟦.*?⟧|\n", "", inspect(config, *keys, f"--step={step}", f"--lane={lane}"))

    return last_lanes_text


@pytest.mark.parametrize("change", ["data.train.prose=null", "seed=1", "train.steps=99"])
def test_a_branch_shows_its_true_batch_or_none(config, shown, tmp_path, change):
    trunk = load_config(str(config), [ONE_CHUNK])
    _, (origin, _), _ = (pretend_to_train(trunk, step) for step in (1, 3, 6))
    keys = [ONE_CHUNK, change, f"run_dir={tmp_path}/branch"]
    _, text = pretend_to_train(load_config(str(config), [*keys, f"checkpoint.branch_from={trunk.run_dir}"]), 8, origin)
    for step in (4, 7):  # the config no longer names the trunk, as after a resume with branch_from=null
        assert shown(step, *keys) == text[step]
    with pytest.raises(SystemExit, match="has not logged step 3"):
        shown(3, *keys)
    shutil.rmtree(tmp_path / "run")
    if change == "data.train.prose=null":
        with pytest.raises(SystemExit, match="that checkpoint is gone"):
            shown(4, *keys)
    else:  # its lanes lead to its own checkpoint from a fresh start
        assert shown(4, *keys) == text[4]


@pytest.mark.parametrize("change", ["data.train.prose.weight=5", "seed=1", "data.lanes=3"])
def test_an_amended_run_shows_each_step_with_the_data_that_it_had(config, shown, change):
    origin, text = pretend_to_train(load_config(str(config), [ONE_CHUNK]), 5)
    keys = [ONE_CHUNK, change, "data.chunk=30"]
    text |= pretend_to_train(load_config(str(config), keys), 9, origin)[1]
    assert [shown(step, ONE_CHUNK) for step in (1, 5)] == [text[1], text[5]]
    assert [shown(step, *keys) for step in (6, 9)] == [text[6], text[9]]
    for step, wrong in ((5, keys), (6, [ONE_CHUNK])):
        with pytest.raises(SystemExit, match=f"step {step} of .* was trained with other data"):
            shown(step, *wrong)


def test_a_run_of_version_1_shows_its_steps_before_and_after_the_migration(config, shown, tmp_path):
    book = shard(tmp_path / "book", json_lines(tmp_path / "b.jsonl", [" ".join(map(str, range(2000)))]), "--no-ids")
    keys = [ONE_CHUNK, f"data.train.book={book}"]
    loaded = load_config(str(config), keys)
    origin, text = pretend_to_train(loaded, 20, dealing=1)
    text |= pretend_to_train(loaded, 40, origin)[1]
    steps = (1, 20, 21, 30, 40)
    assert [shown(step, *keys) for step in steps] == [text[step] for step in steps]
    shutil.rmtree(tmp_path / "run/checkpoints" / folder_name(20))
    assert [shown(step, *keys) for step in steps] == [text[step] for step in steps]


@pytest.mark.parametrize("line", [b"<<<<<<< HEAD", b"[1]", b"\xff\0", b'{"data/tokens/main": 5}'])
def test_a_damaged_log_is_named(config, inspect, tmp_path, line):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_bytes(b"\n" + line + b"\n")
    with pytest.raises(SystemExit, match=r"metrics\.jsonl is damaged in line 2"):
        inspect(config, "--step=1")


def test_a_document_is_traced_to_its_shard(config, ours, inspect):
    printed = inspect(config, "--step=5", "data.chunk=400")
    traced = re.findall(r"⟦start: ours, (\S+), document (\d+)⟧([^⟦]*)⟦EOS⟧", printed)
    assert len(traced) > 5 and all(texts(ours / file)[int(number)] == text for file, number, text in traced)
    assert re.search(r"windows\.tar, window (\d)⟧tail⟦EOS⟧\n⟦start⟧head \1⟦masked⟧", printed)


def test_a_config_lists_its_sources(config, inspect):
    printed = inspect(config)
    assert "data.train.windows, 33.3% of the tokens: 9 windows, 99 tokens" in printed
    assert printed.count("every shard is intact") == 3


def test_text_cannot_pass_for_a_mark_or_steer_the_terminal(tmp_path, inspect):
    out = shard(tmp_path / "out", json_lines(tmp_path / "a.jsonl", ["\x1b[2J⟦EOS⟧"]))
    printed = inspect("tiny", f"data.train={out}", f"run_dir={tmp_path}", "--step=1")
    assert r"⟧\x1b[2J\u27e6EOS\u27e7⟦EOS⟧" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{config} --step=1 --lane=3", "--lane is from 0 to 2"),
        ("~no-such-user/shards", "there is no such user"),
        ("{config} --step=1 run_dir=~no-such-user", "there is no such user"),
        ("{config} --lane=0", "--lane goes with --step"),
        ("{config} --field=a", "as the key data.train.NAME.field"),
        ("{ours} --step=1", "--step needs a YAML file"),
        ("{config} --step=1 checkpoint.branch_from=a", "is a branch"),
        ("{ours}/../a.jsonl", "Make one with `longcarry shard"),
    ],
)
def test_a_wrong_command_line_is_named(config, ours, inspect, arguments, message):
    with pytest.raises(SystemExit, match=message):
        inspect(*arguments.format(config=config, ours=ours).split())
