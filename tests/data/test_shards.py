import gzip
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import webdataset

from longcarry.configs.errors import UserError
from longcarry.data.batches import pack
from longcarry.data.corpus import Corpus
from longcarry.data.lanes import Lane
from longcarry.data.manifest import Manifest
from longcarry.data.mixture import Mixture
from longcarry.launch.cli import main

TEXTS = ["one\ntwo", "größer 大きい 🙂", "a <|endoftext|> b", "x\u2028y" * 400]


def shard(out, *inputs, tokenizer="bytes"):
    main(["shard", *map(str, inputs), "--out", str(out), "--tokenizer", str(tokenizer)])
    return out


def documents(folder):
    corpus = Corpus(folder, lanes=2)
    return [document.tolist() for span in range(corpus.spans) for document in corpus.read(span)]


def texts(folder):
    return [bytes(document).decode() for document in documents(folder)]


@pytest.fixture
def lines(tmp_path):
    path = tmp_path / "in put;.jsonl"
    path.write_text("".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS))
    return path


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
    (folder := tmp_path / "tokenizer").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    return folder, tokenizer


def test_the_stock_reader_opens_our_shards(tmp_path, lines):
    out = shard(tmp_path / "out", lines, "--shard-tokens", "30")
    tars = [str(out / shard.file) for shard in Manifest.read(out).shards]
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode())
    assert len(tars) == 2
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


@pytest.mark.parametrize(("encoding", "newline", "end"), [("utf-8-sig", "\r\n", ""), ("utf-8", "\n\n", "\n \n")])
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
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet", row_group_size=3)
    assert texts(shard(tmp_path / "out", path, "--field=body")) == TEXTS
    for field, message in (("text", "choose one of ['id', 'body', 'holed']"), ("holed", "a.parquet, row 3: ")):
        with pytest.raises(SystemExit, match=re.escape(message)):
            shard(tmp_path / "other", path, f"--field={field}")


def test_a_folder_a_glob_and_a_list_give_the_same_shards(tmp_path):
    files = [tmp_path / "in/a.txt", tmp_path / "in/b/c[1].md"]
    for file in [*files, tmp_path / "in/.git/config"]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(file.name)
    ways = [[tmp_path / "in"], [tmp_path / "in/*"], [*files, files[0]]]
    outs = [shard(tmp_path / f"out{n}", *inputs) for n, inputs in enumerate(ways)]
    assert texts(outs[0]) == ["a.txt", "c[1].md"]
    assert len({(out / "shard-000000.tar").read_bytes() for out in outs}) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "a.jsonl, line 2: not JSON"),
        ("a.jsonl", b'{"body": "a"}', "no field 'text'; choose one of ['body'] with --field"),
        ("a.jsonl", b'{"text": null}', "holds null, not text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        ("a.json", b'[{"text": "a"}]', "not a JSON object"),
        ("a.txt", "größer".encode("cp1252"), "a.txt is not UTF-8 text"),
        ("a.txt", "wide".encode("utf-16"), "a.txt is not UTF-8 text"),
        ("a.txt", b"\n", "no document with any text"),
        ("a.tar.gz", b"", "cannot read .tar files"),
        ("a.parquet", b"PAR1", "a.parquet: "),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-12], "a.jsonl.gz: Truncated"),
        ("a.jsonl.zst", pyarrow.compress(b'{"text": "a"}\n' * 99, "zstd", asbytes=True)[:-3], "a.jsonl.zst: Truncated"),
    ],
)
def test_bad_input_is_named_and_leaves_no_shards(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=re.escape(message)):
        shard(tmp_path / "out", tmp_path / name)
    assert list(tmp_path.glob("out/*")) == []


def test_shards_are_never_overwritten_and_no_match_is_an_error(tmp_path, lines):
    out = shard(tmp_path / "out", lines)
    with pytest.raises(SystemExit, match="is not an empty folder"):
        shard(out, lines)
    with pytest.raises(SystemExit, match="matches no file"):
        shard(tmp_path / "other", lines, tmp_path / "*.txt")
    assert texts(out) == TEXTS


def flip_a_token(folder):
    data = bytearray((folder / "shard-000000.tar").read_bytes())
    data[np.load(folder / "shard-000000.index.npy")[0, 1]] ^= 1
    (folder / "shard-000000.tar").write_bytes(data)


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
    damage(out := shard(tmp_path / "out", lines))
    with pytest.raises(UserError, match=r"shard-000000.*damaged"):
        documents(out)


def test_a_newer_format_is_refused(tmp_path, lines):
    manifest = shard(tmp_path / "out", lines) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="upgrade longcarry"):
        documents(manifest.parent)
