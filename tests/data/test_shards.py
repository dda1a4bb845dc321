import gzip
import json
import os
import re
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import webdataset

from longcarry.configs.errors import UserError
from longcarry.data.loader.batches import pack
from longcarry.data.loader.lanes import Lane
from longcarry.data.loader.mixture import Mixture
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.manifest import Manifest
from tests.data.support import TEXTS, contents, documents, flip, json_lines, opened, shard, texts, write_tar


@pytest.fixture
def lines(tmp_path):
    return json_lines(tmp_path / "in put;.jsonl", TEXTS)


@pytest.fixture
def chat_tokenizer(tmp_path):
    """Shaped like Qwen2's: the separator at 151,643, and the end of a turn as its declared EOS."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*(f"unused{n}" for n in range(151_643 - 256)), *alphabet]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.enable_truncation(16)
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    return folder, tokenizer


def test_the_stock_reader_opens_our_shards(tmp_path, lines):
    out = shard(tmp_path / "out", lines, "--shard-tokens", "30")
    tars = [str(out / shard.file) for shard in Manifest.read(out).shards]
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode())
    assert len(tars) == 2
    with tarfile.open(tars[0]) as tar:
        assert (out / tars[0]).read_bytes()[:512] == tar.next().tobuf(tarfile.USTAR_FORMAT)
    assert [bytes(sample["npy"].tolist()).decode() for sample in samples] == texts(out) == TEXTS


def test_the_separator_closes_documents_and_is_plain_text_inside_them(tmp_path, lines, chat_tokenizer):
    folder, tokenizer = chat_tokenizer
    out = shard(tmp_path / "out", lines, tokenizer=folder)
    corpus = Corpus(out, 1)
    assert [tokenizer.decode(ids, skip_special_tokens=False) for ids in documents(out)] == TEXTS
    assert corpus.tokenizer_files() == {file.name: file.read_bytes() for file in folder.iterdir()}
    batch = pack([Lane(Mixture.of(corpus), 0, 1, 0)], 1, corpus.manifest.tokens)
    assert (batch.tokens == 151_643).sum() == batch.starts.sum() == len(TEXTS)
    assert batch.tokens.min() > 65_535 and batch.tokens.max() == 151_643


@pytest.mark.parametrize(
    ("encoding", "newline", "end"), [("utf-8-sig", "\r\n", ""), ("utf-8", "\n\n", "\n \n"), ("utf-8", "\r", "")]
)
def test_files_as_people_save_them(tmp_path, encoding, newline, end):
    records = [json.dumps({"text": text}) for text in ["", *TEXTS, " \n"]]
    (tmp_path / "a.JSONL").write_bytes((newline.join(records) + end).encode(encoding))
    (tmp_path / "b.txt").write_bytes("one\r\ntwo".encode(encoding))
    assert texts(shard(tmp_path / "out", tmp_path / "a.JSONL", tmp_path / "b.txt")) == [*TEXTS, "one\ntwo"]


@pytest.mark.parametrize(("suffix", "codec"), [(".json.gz", "gzip"), (".jsonl.zst", "zstd"), (".JSONL.ZSTD", "zstd")])
def test_compressed_json_lines_in_several_frames(tmp_path, lines, suffix, codec):
    (tmp_path / f"a{suffix}").write_bytes(2 * pyarrow.compress(lines.read_bytes(), codec, asbytes=True))
    assert texts(shard(tmp_path / "out", tmp_path / f"a{suffix}")) == 2 * TEXTS


def test_parquet(tmp_path):
    table = pyarrow.table({"id": range(4), "body": TEXTS, "holed": ["a", "b", None, "d"]})
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(table, path, row_group_size=3)
    assert texts(shard(tmp_path / "out", path, "--field=body")) == TEXTS
    for field, message in (("text", "choose one of ['body', 'holed']"), ("holed", "a.parquet, row 3: ")):
        with pytest.raises(SystemExit, match=re.escape(message)):
            shard(tmp_path / "other", path, f"--field={field}")


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tgz"])
def test_tars_of_text(tmp_path, name):
    samples = [[(f"{n}.json", json.dumps({"body": text})), (f"{n}.jpg", b"\xff")] for n, text in enumerate(TEXTS)]
    tar = write_tar(tmp_path / name, [member for sample in samples for member in sample])
    assert texts(shard(tmp_path / "out", tar, "--field=body")) == TEXTS


def test_a_folder_a_glob_a_brace_pattern_and_a_list_give_the_same_shards(tmp_path):
    files = [tmp_path / "in/a.txt", tmp_path / "in/b/c[1].md"]
    for file in [*files, tmp_path / "in/.git/config"]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(file.name)
    ways = [[tmp_path / "in"], [tmp_path / "in/*"], [tmp_path / "in/{a.txt,b}"], [files[1], *files]]
    outs = [shard(tmp_path / f"out{n}", *inputs) for n, inputs in enumerate(ways)]
    assert texts(outs[0]) == ["a.txt", "c[1].md"]
    assert all(contents(out) == contents(outs[0]) for out in outs)


def test_our_shards_keep_their_manifest_however_they_are_named(tmp_path, lines):
    out = shard(tmp_path / "out", lines, "--shard-tokens=30")
    ways = [out, out / "*.tar", out / "shard-00000{0..1}.tar", sorted(out.glob("*.tar"), reverse=True)]
    assert len({opened(way, tokenizer=None).manifest.fingerprint for way in ways}) == 1
    assert texts(opened(out / "shard-000001.tar", tokenizer=None)) == TEXTS[2:]
    with pytest.raises(UserError, match="as sources of a mixture"):
        opened([out, shard(tmp_path / "other", lines)])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "a.jsonl, line 2: not JSON"),
        ("a.jsonl", b'{"body": "a"}', "no field 'text'; choose one of ['body'] with --field"),
        ("a.jsonl", b'{"text": null}', "holds null, not text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        ("a.jsonl", b'"a"', "not a JSON object"),
        ("a.txt", "größer".encode("cp1252"), "a.txt: is not UTF-8 text"),
        ("a.txt", "wide".encode("utf-16"), "a.txt: is not UTF-8 text"),
        ("a.txt", "wide".encode("utf-16-le"), "it holds a zero byte"),
        ("a.jsonl", b'{"text": "a"}\r\n\r\n{"text": "\xf6"}', "a.jsonl, line 3: is not UTF-8 text"),
        ("a.jsonl", b'{"text": [1, 2]}', "holds token ids, not text"),
        ("a.jsonl", b"[" * 2000, "a.jsonl, line 1: "),
        ("a.tar", b"", "a.tar is damaged"),
        ("a.txt", b"\n", "no document with any text"),
        ("a.jsonl.gz", b"", "a.jsonl.gz is damaged: it has no bytes"),
        ("a.txt.zst", b"", "a.txt.zst is damaged: it has no bytes"),
        ("a.zip", b"", "cannot read .zip files"),
        ("a.parquet", b"PAR1", "a.parquet: "),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-12], "a.jsonl.gz: Truncated"),
        ("a.jsonl.zst", pyarrow.compress(b'{"text": "a"}\n' * 99, "zstd", asbytes=True)[:-3], "a.jsonl.zst: Truncated"),
    ],
)
def test_bad_input_is_named_and_leaves_no_shards(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=re.escape(message)):
        shard(tmp_path / "out", tmp_path / name)
    assert contents(tmp_path / "out") == {}


def test_shards_are_never_overwritten_and_no_match_is_an_error(tmp_path, lines):
    out = shard(tmp_path / "out", lines)
    before = contents(out)
    assert contents(shard(out, lines)) == before
    for folder, *inputs in (
        [out, lines, "--shuffle"],
        [out, json_lines(tmp_path / "b.jsonl", "ab")],
        [tmp_path, lines],
    ):
        with pytest.raises(SystemExit, match="is not an empty folder"):
            shard(folder, *inputs)
    with pytest.raises(SystemExit, match="matches no file"):
        shard(tmp_path / "other", lines, tmp_path / "*.txt")
    with pytest.raises(SystemExit, match=r"c\.jsonl matches no file"):
        shard(tmp_path / "other", tmp_path / "{b,c}.jsonl")
    assert contents(out) == before


@pytest.mark.parametrize("theirs", ["manifest.json", ".partial/notes"])
def test_another_tools_folder_is_left_as_it_was(tmp_path, lines, theirs):
    out = write_tar(tmp_path / "out/shard-000000.tar", [("0.txt", "mine")]).parent
    json_lines(out / theirs, "a")
    before = set(out.rglob("*")), contents(out)
    with pytest.raises(SystemExit, match="is not an empty folder"):
        shard(out, lines, "--train-tokenizer=260", tokenizer=None)
    assert (set(out.rglob("*")), contents(out)) == before


def test_strays_beside_files_of_many_documents_are_refused_with_a_glob_that_works(tmp_path):
    folder = json_lines(tmp_path / "in/a.jsonl", "a").parent
    json_lines(folder / "a.jsonl.bak", "a")
    write_tar(folder / "b/c.tar.gz", [("0.txt", "c")])
    (folder / "README.md").write_text("read me")
    (folder / "_SUCCESS").touch()
    with pytest.raises(SystemExit, match=r"also README\.md, a\.jsonl\.bak, which") as refusal:
        shard(tmp_path / "out", folder)
    glob = re.search("Give '(.*)'", str(refusal.value))[1]
    assert texts(shard(tmp_path / "out", glob, folder / "README.md")) == ["read me", "a", "c"]


def test_the_output_may_lie_inside_the_input(tmp_path, lines):
    first = contents(shard(tmp_path / "shards", tmp_path))
    assert contents(shard(tmp_path / "shards", tmp_path)) == first


def test_a_document_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(SystemExit, match=r"a\.txt: is over the limit of 256 MiB a document"):
        shard(tmp_path / "out", tmp_path / "a.txt")


def test_a_line_over_the_limit_can_be_skipped(tmp_path, lines, monkeypatch, capsys):
    monkeypatch.setattr("longcarry.data.prepare.documents.MAX_BYTES", 100)
    json_lines(lines, TEXTS[::-1])
    assert texts(shard(tmp_path / "out", lines, "--skip-bad")) == TEXTS[2::-1]
    assert "line 1: is over the limit" in capsys.readouterr().err


def flip_a_token(folder):
    flip(folder / "shard-000000.tar", np.load(folder / "shard-000000.index.npy")[0, 1])


def cut(file):
    return lambda folder: (folder / file).write_bytes((folder / file).read_bytes()[:160])


def drop_a_document_from_the_index(folder):
    index = np.load(folder / "shard-000000.index.npy")
    index[1, -1] += 2**40
    np.save(folder / "shard-000000.index.npy", index)


@pytest.mark.parametrize(
    "damage", [flip_a_token, cut("shard-000000.tar"), cut("shard-000000.index.npy"), drop_a_document_from_the_index]
)
def test_damage_is_reported_with_the_shards_name(tmp_path, lines, damage):
    out = shard(tmp_path / "out", lines)
    damage(out)
    with pytest.raises(UserError, match=r"shard-000000.*damaged"):
        documents(out)


@pytest.mark.parametrize("file", ["shard-000000.tar", "shard-000000.index.npy"])
def test_a_missing_file_is_found_on_opening(tmp_path, lines, file):
    (shard(tmp_path / "out", lines) / file).unlink()
    with pytest.raises(UserError, match=f"{file}.* is missing"):
        opened(tmp_path / "out")


@pytest.mark.parametrize("kept", [0, 10, 160])
def test_a_cut_manifest_is_not_taken_for_another_tools(tmp_path, lines, kept):
    os.truncate(shard(tmp_path / "out", lines) / "manifest.json", kept)
    with pytest.raises(UserError, match=r"manifest\.json is damaged"):
        opened(tmp_path / "out")


def test_a_newer_format_is_refused(tmp_path, lines):
    manifest = shard(tmp_path / "out", lines) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="upgrade longcarry"):
        documents(manifest.parent)
