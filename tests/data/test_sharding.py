import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from longcarry.configs.errors import UserError
from longcarry.data.prepare import sharding
from longcarry.data.shards.manifest import Manifest
from longcarry.data.tokenizer import SEPARATOR, SPEC, from_files
from tests.data.support import TEXTS, contents, documents, json_lines, numbered, opened, shard, texts
from tests.launch.ranks import wait_until

ALL = numbered(180)
OPTIONS = ["--shard-tokens=1500", "--shuffle", "--held-out=0.1"]


@pytest.fixture
def files(tmp_path):
    for n in range(6):
        json_lines(tmp_path / f"in/{n}.jsonl", ALL[30 * n : 30 * n + 30])
    return tmp_path / "in"


def test_the_shuffle_follows_the_seed(tmp_path, files):
    first, again, other = (
        texts(shard(tmp_path / name, files, "--shuffle", f"--seed={seed}"))
        for name, seed in zip("abc", "112", strict=True)
    )
    assert first == again != other and sorted(first) == sorted(other) == sorted(ALL)
    assert len({ALL.index(text) // 30 for text in first[:30]}) > 3


def test_the_held_out_split_shares_no_document_with_the_rest(tmp_path, files):
    json_lines(files / "copies.jsonl", ALL)
    out = shard(tmp_path / "out", files, "--held-out=0.2")
    train = texts(out)
    validation = texts(out / "validation")
    assert sorted(train + validation) == sorted(2 * ALL) and set(train).isdisjoint(validation)
    assert len(validation) / 360 == pytest.approx(0.2, abs=0.07)
    assert texts(shard(tmp_path / "other", files, "--held-out=0.2", "--seed=1") / "validation") != validation


def test_tasks_and_workers_change_no_byte(tmp_path, files, capsys):
    expected = contents(shard(tmp_path / "alone", files, *OPTIONS))
    for task in ("2/3", "0/3"):
        shard(tmp_path / "tasks", files, *OPTIONS, f"--task={task}")
    assert "other tasks have 1 of " in capsys.readouterr().out
    with pytest.raises(UserError, match="tasks is unfinished"):
        opened(tmp_path / "tasks")
    assert contents(shard(tmp_path / "tasks", files, *OPTIONS, "--task=1/3")) == expected
    assert contents(shard(tmp_path / "workers", files, *OPTIONS, "--workers=2")) == expected
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(lambda n: shard(tmp_path / "racing", files, *OPTIONS, f"--task={n}/5"), range(5)))
    assert contents(tmp_path / "racing") == expected


@pytest.mark.parametrize("options", [OPTIONS, OPTIONS[:1]])
def test_an_interruption_at_any_rename_loses_at_most_one_group(tmp_path, options):
    file = json_lines(tmp_path / "a.jsonl", ALL[:90])
    with mock.patch.object(Path, "replace", autospec=True, side_effect=Path.replace) as renames:
        expected = contents(shard(tmp_path / "whole", file, *options))
    groups = sum(call.args[1].name.startswith("pile-") for call in renames.call_args_list)
    for fatal in range(renames.call_count):
        left = iter(range(fatal))

        def rename(path, target, left=left, itself=Path.replace):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return itself(path, target)

        with mock.patch.object(sharding, "write_group", side_effect=sharding.write_group) as written:
            with mock.patch.object(Path, "replace", rename), pytest.raises(SystemExit):
                shard(tmp_path / str(fatal), file, *options)
            assert contents(shard(tmp_path / str(fatal), file, *options)) == expected
        assert written.call_count <= groups + 1


def test_a_killed_command_leaves_no_worker_and_carries_on(tmp_path):
    """It cannot finish first: it names more bad records than a pipe holds, and nobody reads them."""
    file = json_lines(tmp_path / "a.jsonl", [*(text * 200 for text in ALL), *[None] * 3000])
    out = tmp_path / "out"
    options = [file, "--shard-tokens=500000", "--skip-bad"]
    command = [Path(sys.executable).with_name("longcarry"), "shard", *options, "--out", out, "--tokenizer=bytes"]
    with subprocess.Popen([*command, "--workers=2"], stderr=subprocess.PIPE) as process:
        wait_until(lambda: any(out.glob(".partial/*/pile-0.json")), 60, "a shard group")
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert len(workers) >= 2 and not (out / "manifest.json").exists()
    wait_until(lambda: all(map(has_ended, workers)), 60, "the workers to end")
    assert contents(shard(out, *options)) == contents(shard(tmp_path / "whole", *options))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_after_a_bad_record_the_work_is_kept_whether_it_is_mended_or_skipped(tmp_path, files, capsys):
    good = (files / "5.jsonl").read_text()
    (files / "5.jsonl").write_text(f'{good}oops\n{{"text": 1}}\n')
    for out in ("skipped", "mended"):
        with pytest.raises(SystemExit, match=r"5\.jsonl, line 31: not JSON"):
            shard(tmp_path / out, files, "--shard-tokens=500")
    with pytest.raises(SystemExit, match="unfinished shards made with other options"):
        shard(tmp_path / "mended", files)
    assert texts(shard(tmp_path / "skipped", files, "--shard-tokens=500", "--skip-bad")) == ALL
    printed = capsys.readouterr()
    assert "2 bad records skipped" in printed.out and "5.jsonl, line 32: holds 1, not text" in printed.err
    (files / "5.jsonl").write_text(good)
    with mock.patch.object(sharding, "records_to_shard", side_effect=sharding.records_to_shard) as reads:
        assert texts(shard(tmp_path / "mended", files, "--shard-tokens=500")) == ALL
    assert [Path(call.args[0].path).name for call in reads.call_args_list] == ["5.jsonl"]
    assert [Manifest.read(tmp_path / out).skipped for out in ("skipped", "mended")] == [2, 0]


def test_a_trained_tokenizer_has_the_size_asked_for_and_stays_with_the_shards(tmp_path, files):
    json_lines(files / "6.jsonl", TEXTS)
    options = [files, "--train-tokenizer=300", "--shard-tokens=500"]
    out = shard(tmp_path / "out", *options, tokenizer=None)
    corpus = opened(out)
    assert corpus.manifest.tokenizer.vocab_size == 300 and corpus.manifest.tokens < len("".join(ALL)) / 2
    assert list(map(corpus.load_tokenizer().decode, documents(corpus))) == ALL + TEXTS
    assert documents(shard(tmp_path / "reused", files, tokenizer=out)) == documents(out)
    for task in ("1/2", "0/2", "1/2"):
        shard(tmp_path / "tasks", *options, f"--task={task}", tokenizer=None)
    assert contents(tmp_path / "tasks") == contents(out)


def test_a_tokenizer_is_trained_again_when_its_input_is_mended(tmp_path, files):
    options = [files, "--train-tokenizer=300", "--shard-tokens=1000"]
    good = (files / "5.jsonl").read_text()
    (files / "5.jsonl").write_text(json.dumps({"text": "zzzz " * 500}) + "\noops")
    with pytest.raises(SystemExit, match="line 2: not JSON"):
        shard(tmp_path / "out", *options, tokenizer=None)
    assert any(tmp_path.glob("out/.partial/*/pile-0.json"))
    (files / "5.jsonl").write_text(good)
    mended, fresh = (contents(shard(tmp_path / out, *options, tokenizer=None)) for out in ("out", "fresh"))
    assert mended == fresh


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_a_long_text_is_tokenised_in_pieces_with_the_ids_of_the_whole(monkeypatch, style):
    text = Path(json.decoder.__file__).read_text() + f"大きい、小さい。 {SEPARATOR} e\u0301" * 300
    library = tokenizers.Tokenizer(models.BPE())
    if style == "byte-level":
        library.normalizer = normalizers.NFC()
        library.pre_tokenizer = pre_tokenizers.ByteLevel()
    else:  # whose tokens cross words
        library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=[SEPARATOR], show_progress=False, max_token_length=12)
    library.train_from_iterator(text.splitlines(keepends=True), trainer)
    tokenizer = pickle.loads(pickle.dumps(from_files("test", {SPEC: library.to_str().encode()})))
    library.encode_special_tokens = True
    monkeypatch.setattr("longcarry.data.tokenizer.codec.PIECE", 1024)
    some = ["short", text, "a" * 5000, "last"]
    encoded = [ids.tolist() for ids in tokenizer.encode(some)]
    assert [encoded[n] for n in (0, 1, 3)] == [library.encode(some[n]).ids for n in (0, 1, 3)]
    assert tokenizer.decode(encoded[2]).count("a") == 5000


def test_a_file_that_a_kill_left_half_written_is_cleared_away(tmp_path, files):
    out = tmp_path / "out"
    with mock.patch.object(sharding, "write_manifest", side_effect=KeyboardInterrupt), pytest.raises(SystemExit):
        shard(out, files)
    (out / f".{'0f' * 16}").write_text('{"format": "longc')
    assert contents(shard(out, files)) == contents(shard(tmp_path / "whole", files))
