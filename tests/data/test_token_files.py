"""Token ids as other trainers store them, and as users print them."""

import gzip
import json
import shlex
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers

from longcarry.data.prepare import token_files
from tests.data.made_tokenizers import llama2
from tests.data.support import contents, documents, json_lines, npy, numbered, refusal, shard, texts

EOS = 256
ALL = numbered(30)
IDS = [list(text.encode()) for text in ALL]
CLOSED = np.array([one for ids in IDS for one in [*ids, EOS]])
OPENED = np.roll(CLOSED, 1)


@pytest.fixture(autouse=True)
def short_reads(monkeypatch):
    monkeypatch.setattr(token_files, "IDS_AT_ONCE", 7)


def llmc(signature, version, dtype):
    return struct.pack("<3i", signature, version, len(OPENED)).ljust(1024, b"\0") + OPENED.astype(dtype).tobytes()


def megatron(path, sequences, bounds, code=8, dtype="<u2"):
    lengths = np.array([len(ids) for ids in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(bounds))
    index = header + lengths.tobytes() + offsets.tobytes() + np.array(bounds, "<i8").tobytes()
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".idx").write_bytes(index)
    path.write_bytes(np.concatenate(sequences).astype(dtype).tobytes())
    return path


STREAMS = {
    "nanogpt.bin": CLOSED.astype("<u2").tobytes(),
    "olmo.npy": CLOSED.astype("<u2").tobytes(),
    "numpy.npy": npy(OPENED.astype(">i4")),
    "gpt-2.bin": llmc(20240520, 1, "<u2"),
    "llama-3.bin": llmc(20240801, 7, "<u4"),
    "packed.bin.gz": gzip.compress(CLOSED.astype("<u2").tobytes()),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_of_ids_gives_the_shards_of_its_text(tmp_path, name):
    (tmp_path / name).write_bytes(STREAMS[name])
    inputs = {"ids": tmp_path / name, "text": json_lines(tmp_path / "a.jsonl", ALL)}
    ours, expected = (contents(shard(tmp_path / out, file, "--held-out=0.2")) for out, file in inputs.items())
    assert all(ours[tar] == expected[tar] for tar in ("shard-000000.tar", "validation/shard-000000.tar"))


def test_a_large_vocabulary_means_wide_ids_and_olmos_records_are_left_out(tmp_path):
    vocabulary = {f"w{number}": number for number in range(70_000)} | {"<|endoftext|>": 70_000}
    (tmp_path / "wide").mkdir()
    tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])).save(str(tmp_path / "wide/tokenizer.json"))
    (tmp_path / "in").mkdir()
    np.array([1, 69_999, 70_000, 2, 70_000], "<u4").tofile(tmp_path / "in/part-0.npy")
    (tmp_path / "in/part-0.csv.gz").write_bytes(gzip.compress(b"0,3,id,source,1\n"))
    assert documents(shard(tmp_path / "out", tmp_path / "in", tokenizer=tmp_path / "wide")) == [[1, 69_999], [2]]
    narrow = tmp_path / "a.bin"
    CLOSED[:100].astype("<u2").tofile(narrow)
    assert "pass --format uint16" in refusal(tmp_path / "other", narrow, tokenizer=tmp_path / "wide")


def test_nanogpts_validation_set_is_not_trained_on(tmp_path):
    CLOSED.astype("<u2").tofile(tmp_path / "train.bin")
    CLOSED.astype("<u2").tofile(tmp_path / "val.bin")
    (tmp_path / "prepare.py").write_text("import numpy")
    assert texts(shard(tmp_path / "out", shlex.split(refusal(tmp_path / "out", tmp_path))[-1])) == ALL


def test_wide_ids_are_not_taken_for_twice_as_many(tmp_path):
    file = tmp_path / "a.bin"
    CLOSED.astype("<u4").tofile(file)
    assert "pass --format uint32" in refusal(tmp_path / "out", file)
    (tmp_path / "prepare.py").write_text("import numpy")
    assert "also prepare.py" in refusal(tmp_path / "out", tmp_path, "--format=uint32")
    assert texts(shard(tmp_path / "out", file, "--format=uint32")) == ALL


@pytest.mark.parametrize(
    ("sequences", "bounds", "keys"),
    [
        ([[*ids, EOS] for ids in IDS], range(31), {}),
        ([[*ids, EOS] for ids in IDS], [0], {"code": 4, "dtype": "<i4"}),
        ([part for ids in IDS for part in (ids[:5], [*ids[5:], EOS])], [0, *range(0, 61, 2)], {}),
    ],
)
def test_megatrons_documents(tmp_path, sequences, bounds, keys):
    file = megatron(tmp_path / "in/a_text_document.bin", sequences, list(bounds), **keys)
    assert texts(shard(tmp_path / "file", file)) == texts(shard(tmp_path / "folder", file.parent)) == ALL
    assert "give the .bin file" in refusal(tmp_path / "out", file.with_suffix(".idx"))
    for damaged in (file, file.with_suffix(".idx")):
        whole = damaged.read_bytes()
        damaged.write_bytes(whole[:-4])
        assert "is damaged" in refusal(tmp_path / "out", file, "--skip-bad")
        damaged.write_bytes(whole)


def test_ids_without_the_tokenizers_eos_need_the_users_word(tmp_path):
    bare = tmp_path / "bare.bin"
    np.array(IDS[3], "<u2").tofile(bare)
    indexed = megatron(tmp_path / "indexed.bin", IDS, list(range(31)))
    for file, expected in ((bare, ALL[3:4]), (indexed, ALL)):
        assert "if both are right, pass --ids" in refusal(tmp_path / file.stem, file)
        assert texts(shard(tmp_path / file.stem, file, "--ids")) == expected


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.bin", np.array([1, EOS, 257], "<u2").tobytes(), "holds the id 257, and bytes has 257 tokens"),
        ("a.npy", npy([1, EOS, -100]), "holds the id -100"),
        ("a.jsonl", b'{"text": [1]}\n{"text": [257]}', "line 2: holds the id 257"),
        ("a.bin", STREAMS["nanogpt.bin"][:-1], "ends inside an id"),
        ("a.bin", STREAMS["gpt-2.bin"][:-2], "its header says"),
        ("a.npy", STREAMS["numpy.npy"][:-4], "its header says"),
        ("a.npy", npy(np.ones((2, 2), int)), "not one row of token ids"),
    ],
    ids=range(7),
)
def test_foreign_ids_and_damage_are_never_skipped(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    assert said in refusal(tmp_path / "out", tmp_path / name, "--ids", "--skip-bad")


def test_a_document_over_the_limit_is_skipped_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "MAX_BYTES", 4 * 50)
    bare = tmp_path / "bare.bin"
    CLOSED.astype("<u2").tofile(bare)
    indexed = megatron(tmp_path / "indexed.bin", [[*ids, EOS] for ids in IDS], list(range(31)))
    for file in (bare, indexed):
        assert texts(shard(tmp_path / file.stem, file, "--skip-bad")) == [text for text in ALL if len(text) <= 50]


def test_ids_in_a_field_are_refused_until_the_user_says_that_they_are_ids(tmp_path):
    closed = [[*ids, EOS] for ids in IDS]
    pyarrow.parquet.write_table(pyarrow.table({"text": closed}), tmp_path / "a.parquet")
    json_lines(tmp_path / "lists.jsonl", closed)
    json_lines(tmp_path / "printed.jsonl", [f"tensor({ids}, device='cuda:0')" for ids in closed])
    (tmp_path / "a.csv").write_text("text\n" + "".join(f'"{np.array(ids)}"\n' for ids in closed))
    for name in ("a.parquet", "lists.jsonl", "printed.jsonl", "a.csv"):
        assert "--ids" in refusal(tmp_path / f"{name}-out", tmp_path / name, "--skip-bad")
        assert texts(shard(tmp_path / f"{name}-out", tmp_path / name, "--ids")) == ALL


@pytest.mark.parametrize("printed", [json.dumps, lambda ids: " ".join(map(str, ids))])
def test_a_text_file_of_printed_lists(tmp_path, printed):
    file = tmp_path / "a.txt"
    file.write_text("".join(printed(ids) + "\n" for ids in IDS))
    assert "Pass --ids" in refusal(tmp_path / "out", file)
    assert "pass --format lines" in refusal(tmp_path / "out", file, "--ids")
    assert texts(shard(tmp_path / "out", file, "--ids", "--format=lines")) == ALL
    assert texts(shard(tmp_path / "prose", file, "--no-ids")) == [file.read_text()]


@pytest.mark.parametrize(
    ("text", "said"), [("[1 2 3 ... 7 8 9]", "has lost ids"), ([1, EOS, 2], "has an EOS inside"), ("a", "holds text")]
)
def test_what_is_no_document_of_ids_is_a_bad_record(tmp_path, text, said):
    assert said in refusal(tmp_path / "out", json_lines(tmp_path / "a.jsonl", [text]), "--ids")


@pytest.mark.parametrize("as_file", [True, False])
def test_given_ids_get_the_tokenizers_bos_once(tmp_path, as_file):
    bos = 1
    eos = 2
    if as_file:
        path = tmp_path / "a.bin"
        np.array([300, 301, eos, bos, 302, eos], "<u2").tofile(path)
    else:
        path = json_lines(tmp_path / "a.jsonl", [[300, 301], [bos, 302]])
    shards = shard(tmp_path / "shards", path, "--ids", tokenizer=llama2(tmp_path / "llama"))
    assert documents(shards) == [[bos, 300, 301], [bos, 302]]
