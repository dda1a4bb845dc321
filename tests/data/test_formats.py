"""Each format of text gives its documents, and each refusal's advice leads to them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import shlex
import shutil
import subprocess
import tracemalloc
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from braceexpand import braceexpand
from hypothesis import given, settings
from hypothesis import strategies as st

from longcarry.data.files.compression import zstd
from longcarry.data.files.storage import File
from longcarry.data.formats import json_values
from longcarry.data.prepare.documents import read_records
from tests.data.support import TEXTS, contents, json_lines, refusal, shard, text_tar, texts

ALL = [*TEXTS, '"Quoted", he said;\tand "again"', "NA", "007"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(ALL)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()


def table(delimiter=",", rows=ROWS):
    file = io.StringIO()
    writer = csv.DictWriter(file, ["id", "text"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue().encode()


def arrow(rows=ROWS, writer=pyarrow.ipc.new_stream):
    file = io.BytesIO()
    columns = pyarrow.Table.from_pylist(rows)
    with writer(file, columns.schema) as batches:
        batches.write_table(columns, max_chunksize=3)
    return file.getvalue()


def parquet(rows=ROWS):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def warc(kind="conversion"):
    records = [("warcinfo", b"about the crawl"), *((kind, text.encode()) for text in ALL)]
    layout = b"WARC/1.0\r\nWARC-Type: %s\r\nContent-Length: %d\r\n\r\n%s\r\n\r\n"
    return b"".join(layout % (name.encode(), len(data), data) for name, data in records)


def long_window(data):
    """As `zstd --long=31` writes from a pipe: the frame asks for a window of 2 GiB."""
    frame = bytearray(zstd.compress(data, options={zstd.CompressionParameter.content_size_flag: 0}))
    frame[5] = (31 - 10) << 3
    return bytes(frame)


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


WORDS = st.text('a"\\[]{},\n\x01ö🙂')
SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\0\0\0\0"
FILES = {
    "a.csv": table(),
    "excel.CSV": b"\xef\xbb\xbf\r\n" + table(";").replace(b"id;text", b"Id;Text") + b";\r\n\r\n",
    "a.tsv": table("\t"),
    "commas.tsv": table(),
    "a.csv.gz": gzip.compress(table()),
    "a.jsonlines": LINES,
    "array.json": json.dumps(ROWS).encode(),
    "array.jsonl": b"\xef\xbb\xbf" + json.dumps(ROWS, indent=1, ensure_ascii=False).encode(),
    "strings.json": json.dumps(ALL).encode(),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "a.arrow": arrow(),
    "a.feather": arrow(writer=pyarrow.ipc.new_file),
    "a.warc.wet.gz": gzip.compress(warc()),
    "a.jsonl.bz2": bz2.compress(LINES[:50]) + bz2.compress(LINES[50:]),
    "a.jsonl.xz": lzma.compress(LINES[:50]) + bytes(4) + lzma.compress(LINES[50:]),
    "a.jsonl.zst": SKIPPABLE_FRAME + long_window(LINES[:50]) + SKIPPABLE_FRAME + long_window(LINES[50:]),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_its_documents(tmp_path, name):
    assert texts(shard(tmp_path / "out", written(tmp_path / name, FILES[name]))) == ALL


def test_a_tar_may_be_compressed_with_xz(tmp_path):
    tar = written(tmp_path / "a.tar.xz", lzma.compress(text_tar(tmp_path / "plain", ALL).read_bytes()))
    assert texts(tar) == texts(shard(tmp_path / "out", tar)) == ALL


@settings(max_examples=25)
@given(
    st.lists(WORDS | st.integers() | st.dictionaries(WORDS, st.floats() | st.none(), max_size=3), max_size=5),
    st.integers(1, 9),
)
def test_an_array_gives_its_items_wherever_the_reads_end(items, size):
    stream = io.BytesIO(json.dumps(items, ensure_ascii=False).encode())
    with mock.patch.object(json_values, "READ", size):
        found = [record.data.decode() for record in json_values.json_values(stream, "a.json")]
    assert found == [json.dumps(item, ensure_ascii=False) for item in items]


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.arrow", "a.jsonl.xz"])
def test_memory_does_not_grow_with_a_file(tmp_path, name):
    rows = [{"id": 1, "text": "word " * 4000}] * 1500
    makers = {
        "a.csv": lambda: table(rows=rows),
        "a.json": lambda: json.dumps(rows).encode(),
        "a.arrow": lambda: arrow(rows),
        "a.jsonl.xz": lambda: lzma.compress("\n".join(map(json.dumps, rows)).encode(), preset=0),
    }
    file = File.at(str(written(tmp_path / name, makers[name]())))
    tracemalloc.start()
    count = sum(1 for _ in read_records(file, "text"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == len(rows) and peak < 20e6  # of 30e6


@pytest.mark.parametrize(
    ("name", "content", "said", "option"),
    [
        ("wiki_00", LINES, "does not tell the format", "--format=jsonl"),
        ("train.jsonl.00", LINES, "does not tell the format", "--format=json"),
        ("part-00000.gz", gzip.compress(LINES), "does not tell the format", "--format=jsonl"),
        ("part-00000", parquet(), "does not tell the format", "--format=parquet"),
        ("a.txt", LINES, "Pass --format jsonl to read each", "--format=jsonl"),
        ("a.txt", json.dumps(ROWS, indent=1).encode(), "Pass --format jsonl to read each", "--format=jsonl"),
        ("a.txt", warc(), "Pass --format warc to read each", "--format=warc"),
    ],
    ids=range(7),
)
def test_many_documents_under_another_name_are_refused_until_the_format_is_given(tmp_path, name, content, said, option):
    file = written(tmp_path / name, content)
    assert said in refusal(tmp_path / "out", file)
    assert texts(shard(tmp_path / "out", file, option)) == ALL


def test_whole_files_and_lines_are_taken_where_the_user_says_so(tmp_path):
    written(tmp_path / "in/README.md", b"read me")
    code = written(tmp_path / "in/a.py", b"one\r\n\r\ntwo")
    message = refusal(tmp_path / "out", code.parent)
    assert "Pass --format text" in message
    assert texts(shard(tmp_path / "out", code.parent, "--format=text")) == ["read me", "one\n\ntwo"]
    assert texts(shard(tmp_path / "only", shlex.split(message)[-1])) == ["read me"]
    assert texts(shard(tmp_path / "lines", code, "--format=lines")) == ["one", "two"]
    beside_lines = refusal(tmp_path / "mixed", code, json_lines(tmp_path / "a.jsonl", "ab"))
    assert "--format text" not in beside_lines and "Give each the suffix" in beside_lines


def test_an_option_that_no_file_uses_is_refused(tmp_path):
    file = written(tmp_path / "a.txt", table())
    tar = text_tar(tmp_path / "a.tar", "ab")
    assert "--format csv" in refusal(tmp_path / "out", file, "--field=text")
    assert "--member is for tars" in refusal(tmp_path / "out", file, "--member=txt")
    assert "have no field 'body'" in refusal(tmp_path / "out", tar, "--field=body")
    assert "--field body has no use" in refusal(tmp_path / "out", tar, "--field=body", "--member=txt")
    assert texts(shard(tmp_path / "out", file, "--field=text", "--format=csv")) == ALL


@pytest.mark.parametrize("given", ["text", "doc"])
@pytest.mark.parametrize("name", ["a.json", "a.parquet", "a.arrow"])
def test_the_fields_that_a_refusal_offers_hold_the_text(tmp_path, name, given):
    rows = [{"id": 1, "doc": {"size": 2, "page": {"body": text}}} for text in ALL]
    makers = {"a.json": lambda rows: json.dumps(rows).encode(), "a.parquet": parquet, "a.arrow": arrow}
    file = written(tmp_path / name, makers[name](rows))
    field = re.search(r"choose one of \['([^']*)'\]", refusal(tmp_path / "out", file, f"--field={given}"))[1]
    assert texts(shard(tmp_path / "out", file, f"--field={field}")) == ALL


@pytest.mark.skipif(not shutil.which("jq"), reason="needs jq")
def test_documents_inside_one_object_are_refused_with_a_command_that_frees_them(tmp_path):
    file = written(tmp_path / "a.json", json.dumps({"all": {"user's rows": ROWS}}).encode())
    command = shlex.split(re.search("`(jq .*)`", refusal(tmp_path / "out", file))[1])
    lines = subprocess.run([*command, file], capture_output=True, check=True).stdout
    assert texts(shard(tmp_path / "out", written(tmp_path / "a.jsonl", lines))) == ALL


def test_shards_are_not_taken_for_token_files(tmp_path):
    shard(tmp_path / "shards", written(tmp_path / "a.txt", b"words"))
    assert f"data.train={tmp_path}/shards" in refusal(tmp_path / "out", tmp_path / "shards")


def test_a_tsv_that_can_be_read_in_two_ways_is_refused(tmp_path):
    file = written(tmp_path / "a.tsv", b'id\ttext\n1\t"Hi\n2\tx\n3\tend"\n')
    assert "could each be a row" in refusal(tmp_path / "out", file)
    assert texts(shard(tmp_path / "rows", file, "--format=plain-tsv")) == ['"Hi', "x", 'end"']
    assert texts(shard(tmp_path / "cell", file, "--format=csv")) == ["Hi\n2\tx\n3\tend"]


def test_a_tsv_whose_quotes_are_text(tmp_path):
    file = written(tmp_path / "a.tsv", b'id\ttext\n1\t"So," he said\n2\t"open\n')
    assert "pass --format plain-tsv" in refusal(tmp_path / "out", file)
    assert texts(shard(tmp_path / "out", file, "--format=plain-tsv")) == ['"So," he said', '"open']


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", b'id,text\n1,"a\nb"\n2,x,y\n3,c\n', "line 4: has 3 cells, and the header has 2"),
        ("a.csv", b'id, text\n1, "a\nb"\n2, \xf6\n3, c\n', "line 4: is not UTF-8"),
        ("a.json", b'["a\\nb", "\\ud83d", "c"]', "item 2: the text holds half of a surrogate pair"),
        ("a.json", b'["a\\nb", "\xf6", "c"]', "item 2: is not UTF-8"),
        ("a.arrow", arrow([{"text": "a\nb"}, {"text": "ö"}, {"text": "c"}]).replace("ö".encode(), b"\xf6x"), "row 2"),
    ],
    ids=range(5),
)
def test_a_bad_record_is_named_and_spoils_no_other(tmp_path, name, content, said):
    file = written(tmp_path / name, content)
    assert said in refusal(tmp_path / "out", file)
    assert texts(shard(tmp_path / "out", file, "--skip-bad")) == ["a\nb", "c"]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", b'id,text\n1,"never closed\n2,b\n', "line 2: the row cannot be read"),
        ("a.csv", b"My corpus\n" + table(), "remove any title above it"),
        ("a.csv", b"text,text\na,b\n", "2 columns are named 'text'"),
        ("a.csv", table().decode().encode("utf-16"), "save it as UTF-8"),
        ("a.json", b'[{"text": "a"}, {"text": "b"}', "ends inside its array"),
        ("a.json", b'[{"text": "a"}, {"text" "b"}]', "item 2: not JSON"),
        ("a.jsonl", gzip.compress(LINES), "add .gz to its name"),
        ("a.jsonl.gz", LINES, "take that suffix off its name"),
        ("a.jsonl.xz", lzma.compress(LINES)[:-5], "Truncated"),
        ("a.jsonl.xz", lzma.compress(LINES) + b"X" + lzma.compress(LINES)[1:], "cannot read"),
        ("a.jsonl.zst", zstd.compress(LINES) + b"X" + zstd.compress(LINES)[1:], "cannot read"),
        ("a.parquet.gz", gzip.compress(parquet()), "unpack it"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.arrow", arrow()[:-40], "cannot read"),
        ("a.wet", warc()[:-6], "record 8: is damaged"),
        ("a.warc", warc("response"), "Give the crawl's WET files"),
    ],
    ids=range(16),
)
def test_a_fault_of_the_whole_file_is_never_skipped(tmp_path, name, content, said):
    message = refusal(tmp_path / "out", written(tmp_path / name, content), "--skip-bad")
    assert name in message and said in message


@pytest.mark.parametrize(
    "layout",
    [
        "dataset_dict.json {train,test}/{state,dataset_info}.json {train,test}/data-00000-of-00001.arrow",
        "dataset_info.json json-train.arrow json-test.arrow cache-e354867ba2a46539.arrow",
    ],
)
def test_a_folder_of_datasets_gives_one_split(tmp_path, layout):
    for name in (name for pattern in layout.split() for name in braceexpand(pattern)):
        rows = ROWS if "train" in name else [{"text": "held out"}]
        written(tmp_path / "my data" / name, arrow(rows) if name.endswith("arrow") else b"{}")
    choices = refusal(tmp_path / "out", tmp_path / "my data").partition("to train on: ")[2]
    assert texts(shard(tmp_path / "out", shlex.split(choices)[0].rstrip(","))) == ALL
    split = tmp_path / "my data/train"
    if split.exists():
        assert texts(shard(tmp_path / "split", split)) == ALL


def test_a_finished_folder_is_known_by_what_was_read(tmp_path):
    file = written(tmp_path / "wiki_00", LINES)
    out = shard(tmp_path / "out", file, "--format=text")
    before = contents(out)
    assert contents(shard(out, file, "--format=text", "--no-ids")) == before
    assert "is not an empty folder" in refusal(out, file, "--format=jsonl")


def test_a_tokenizer_is_trained_on_the_documents_of_the_given_format(tmp_path):
    file = written(tmp_path / "part-0", table())
    trained = shard(tmp_path / "a", file, "--format=csv", "--train-tokenizer=270", tokenizer=None)
    expected = shard(tmp_path / "b", written(tmp_path / "a.jsonl", LINES), "--train-tokenizer=270", tokenizer=None)
    assert contents(trained)["tokenizer.json"] == contents(expected)["tokenizer.json"]
