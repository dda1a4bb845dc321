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
from longcarry.data.batches import batches, pack
from longcarry.data.lanes import Lane
from longcarry.data.layout import deal
from longcarry.launch.cli import main
from longcarry.launch.trainer.checkpoint_format import RECORD, Record, folder_name, lane_file
from longcarry.launch.trainer.corpora import open_corpora
from longcarry.launch.trainer.stream import Stream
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
    (path := tmp_path / "a.yaml").write_text(json.dumps({"base": "tiny", "run_dir": f"{tmp_path}/run", "data": data}))
    return path


@pytest.mark.parametrize("step", [1, 3, 40])
def test_a_steps_text_is_the_trainers_batch(config, inspect, tmp_path, step):
    loaded = load_config(str(config))
    stream = batches(open_corpora(loaded, tmp_path)[0], loaded.data, loaded.seed, deal(3, 3, 0, 1), {})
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


def pretend_to_train(config, step, origin=None):
    """Leaves a checkpoint of the data's side of a run, with a lane that went on from `origin`, and logs each step."""
    run, mixture = Path(config.run_dir), open_corpora(config, Path())[0]
    sources = {name: {"fingerprint": one.manifest.fingerprint, "share": share} for name, one, share in mixture.parts}
    stream, (before, then, rows) = Stream(sources=sources, lanes=1, seed=config.seed), origin or (0, None, None)
    cursor = then.carry_over(rows, stream) if then and then.seed == stream.seed else None
    lane, log, text = Lane(mixture, 0, 1, config.seed, cursor), "", {}
    for done in range(before + 1, step + 1):
        text[done] = "".join(chr(token) for token in pack([lane], 1, 40).tokens[0] if token != 256)
        log += (
            json.dumps({"step": done, "tokens": 40 * done, "data/tokens/all": sum(p.taken for p in lane.cursor)}) + "\n"
        )
    (folder := run / "checkpoints" / folder_name(step) / "lanes").mkdir(parents=True)
    (folder.parent / lane_file(0)).write_bytes(saved := save({"cursor": np.array(lane.cursor)}))
    fields = {"optimizer": "", "updates": {}, "recent_losses": [], "milestone": False, "model": config.model}
    fields |= {"branched_from": config.checkpoint.branch_from, "crc32": {lane_file(0): zlib.crc32(saved)}}
    record = Record(step=step, tokens=40 * step, tokenizer=mixture.tokenizer, stream=stream, **fields)
    (folder.parent / RECORD).write_bytes(record.to_bytes())
    (run / "metrics.jsonl").write_text(log)
    return (step, stream, lane.cursor), text


@pytest.mark.parametrize("change", ["data.train.prose=null", "seed=1", "train.steps=99"])
def test_a_branch_shows_its_true_batch_or_none(config, inspect, tmp_path, change):
    keys = ["data={lanes: 1, chunks_per_step: 1, ramp: []}"]
    trunk = load_config(str(config), keys)
    _, (origin, _), _ = (pretend_to_train(trunk, step) for step in (1, 3, 6))
    keys += [change, f"run_dir={tmp_path}/branch"]
    _, text = pretend_to_train(load_config(str(config), [*keys, f"checkpoint.branch_from={trunk.run_dir}"]), 8, origin)
    for step in (4, 7):  # the config no longer names the trunk, as after a resume with branch_from=null
        assert re.sub(r"⟦.*?⟧|\n", "", inspect(config, *keys, f"--step={step}")) == text[step]
    with pytest.raises(SystemExit, match="has not logged step 3"):
        inspect(config, *keys, "--step=3")
    shutil.rmtree(tmp_path / ("run/checkpoints/step-00000003" if "prose" in change else "run"))
    with pytest.raises(SystemExit, match="that checkpoint is gone"):
        inspect(config, *keys, "--step=4")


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
