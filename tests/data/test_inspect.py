import json
import re
from itertools import islice

import pytest

from longcarry.configs.load import load_config
from longcarry.data.batches import batches
from longcarry.data.layout import deal
from longcarry.launch.cli import main
from longcarry.launch.trainer.corpora import open_corpora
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
