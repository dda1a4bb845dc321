"""Other tools' WebDataset shards, read as they are."""

import gzip
import json
import os
import pickle
import re
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from longcarry.configs.data import Source
from longcarry.configs.errors import UserError
from longcarry.data.loader.batches import pack
from longcarry.data.loader.lanes import MASKED, Lane
from longcarry.data.loader.mixture import Mixture, Part
from longcarry.data.shards import external, external_index
from tests.data.support import (
    TEXTS,
    contents,
    documents,
    flip,
    json_lines,
    npy,
    numbered,
    opened,
    shard,
    steps,
    text_tar,
    texts,
    write_tar,
)

ALL = TEXTS + numbered(40)
EOS = 256
MEMBERS = {
    "txt": lambda text: text,
    "text.json": lambda text: {"url": "a", "text": text},
    "npy": lambda text: np.array([*text.encode(), EOS], ">i2"),
    "json": lambda text: list(text.encode()),
    "json.gz": lambda text: list(text.encode()),
}


def refused(message):
    return pytest.raises(UserError, match=re.escape(message))


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
@pytest.mark.parametrize("member", MEMBERS)
def test_the_stock_writers_shards_give_the_batches_of_our_own_and_resume(tmp_path, member, suffix):
    with webdataset.TarWriter(str(tmp_path / f"a.{suffix}")) as tar:
        for n, text in enumerate(ALL):
            unrelated = {
                "cls": 3,
                "meta.json": {"score": 1},
                "embedding.npy": np.ones(3),
                "bin": bytes(70_000 * (n == 5)),
            }
            tar.write({"__key__": f"v1.0/{n}", member: MEMBERS[member](text)} | unrelated)
    corpus = pickle.loads(pickle.dumps(opened(tmp_path)))
    assert texts(corpus) == ALL
    expected, _ = steps(opened(shard(tmp_path / "ours", json_lines(tmp_path / "a.jsonl", ALL))), 60)
    first, cursors = steps(corpus, 23)
    assert first + steps(opened(tmp_path / f"a.{suffix}"), 37, cursors)[0] == expected


def test_tars_are_indexed_once_into_the_cache_and_again_when_they_change(tmp_path, cache):
    folder = tmp_path / "read only; $(true)"
    for n, name in enumerate(["0.tar", "1.tar.gz", "2.tar"]):
        text_tar(folder / name, ALL[n::3])
    before = contents(folder)
    folder.chmod(0o555)

    def indexed():
        with mock.patch.object(external_index, "documents_in", side_effect=external_index.documents_in) as reads:
            corpus = opened(folder)
        return [Path(call.args[0].path).name for call in reads.call_args_list], corpus

    (names, first) = indexed()
    (again, _) = indexed()
    assert len(names) == 3 and again == [] and contents(folder) == before
    assert sum(map(len, contents(cache).values())) < len(before["0.tar"]) / 4
    next(cache.glob("*.members")).unlink()
    assert indexed()[0] == ["1.tar.gz"]
    assert opened(shutil.copytree(folder, tmp_path / "moved")).manifest.fingerprint == first.manifest.fingerprint
    text_tar(folder / "2.tar", [text.upper() for text in ALL[2::3]])
    names, changed = indexed()
    assert names == ["2.tar"] and changed.manifest.fingerprint != first.manifest.fingerprint


def test_text_is_tokenised_as_it_is_read_and_its_tokens_are_estimated(tmp_path, monkeypatch):
    many = numbered(1500)
    ours = shard(tmp_path / "ours", json_lines(tmp_path / "a.jsonl", many), "--train-tokenizer=290", tokenizer=None)
    monkeypatch.setattr(external_index, "COUNTED_IN_FULL", 0)
    monkeypatch.setattr(external_index, "STRIDE", 1000)
    corpus = opened(text_tar(tmp_path / "a.tar", [" ", *many]), tokenizer=ours)
    assert documents(corpus) == documents(ours) and corpus.tokenizer_files() == opened(ours).tokenizer_files()
    assert corpus.manifest.tokens == pytest.approx(opened(ours).manifest.tokens, rel=0.05)


def test_a_glob_a_brace_pattern_a_folder_and_a_list_resolve_alike(tmp_path):
    tars = [text_tar(tmp_path / f"s-{n:02d}.tar", ALL[:n]) for n in range(3)]  # the first is empty
    (tmp_path / "manifest.json").write_text('{"made by": "another tool"}\n' * 2)
    ways = [tmp_path, tmp_path / "s-*", tmp_path / "s-{00..02}.tar", tars[::-1]]
    ways.append(tmp_path / f"{{{','.join(tar.name for tar in tars * 30)}}}")  # longer than a file's name can be
    assert [texts(opened(way)) for way in ways] == [[ALL[0], *ALL[:2]]] * 5
    for way, missing in (("t-*", "t-*"), ("s-{00..03}.tar", "s-03.tar")):
        with refused(f"{missing} matches no file"):
            opened(tmp_path / way)


@pytest.mark.parametrize("header", [0, 1, 4])
@pytest.mark.parametrize("harm", ["cut at", "cut in", "cut after", "flipped", "zeroed"])
def test_a_damaged_tar_is_named(tmp_path, harm, header):
    tar = text_tar(tmp_path / "a.tar", "abcde")
    data = bytearray(tar.read_bytes())
    at = 1024 * header
    cut = {"cut at": at, "cut in": at + 100, "cut after": at + 512}.get(harm)
    data[at : at + 512] = (
        bytes(512) if harm == "zeroed" else bytes([data[at] ^ (harm == "flipped")]) + data[at + 1 :][:511]
    )
    tar.write_bytes(data[:cut])
    (tmp_path / "b.tar.gz").write_bytes(gzip.compress(data[:cut]))
    for name in ("a.tar", "b.tar.gz"):
        with refused(f"{name} is damaged"):
            opened(tmp_path / name)
        with pytest.raises(SystemExit, match=f"{name} is damaged"):
            shard(tmp_path / "out", tmp_path / name, "--skip-bad")


def test_a_flipped_bit_is_found_by_gzips_checksum_or_by_ours(tmp_path, cache):
    plain = text_tar(tmp_path / "a.tar", ALL * 8)
    stored = tmp_path / "b.tar.gz"
    stored.write_bytes(gzip.compress(plain.read_bytes(), compresslevel=0))
    flip(stored, stored.read_bytes().rindex(b"document"))
    with refused("b.tar.gz"):
        opened(stored)
    corpus = opened(plain)
    index = next(cache.glob("*.index.npy"))
    for file, offset in [(plain, 512), *((index, 128 + 8 * (row * 8 * len(ALL) + 9)) for row in range(4))]:
        flip(file, offset)
        with pytest.raises(UserError, match=r"a\.tar"):
            documents(corpus)
        flip(file, offset)


@pytest.mark.parametrize(
    ("names", "member", "loaded"),
    [
        ("v1.0/a.txt v1.1/a.txt ./b.TXT", None, [0, 1, 2]),
        ("a.b.txt c.d.txt", None, [0, 1]),
        ("a.cls b.txt a.txt b.cls", None, [1, 2]),
        ("._a.txt a.txt __meta__/b.txt LICENSE", None, [1]),
        ("a.b.txt a.c.txt", "*txt", [0, 1]),
        ("a.txt a.url.txt b.txt", "txt", [0, 2]),
        ("a.md a.txt", "md", [0]),
        ("a.md b.txt", "*", [0, 1]),
        ("README.md a.jsonl a.txt metadata.json 007_stats.json", None, [2]),
        ("README.txt 1.txt", "[0-9]*.txt", [1]),
    ],
)
def test_member_names(tmp_path, names, member, loaded):
    tar = write_tar(tmp_path / "a.tar", [(name, f"text {n}") for n, name in enumerate(names.split())])
    assert texts(opened(tar, member=member)) == [f"text {n}" for n in loaded]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.b.txt", "x"), ("b.txt", "x"), ("a.c.txt", "x")], "the members a.b.txt and a.c.txt belong to one sample"),
        ([("a.txt", "x"), ("b.txt", "x"), ("c.json", '{"text": "x"}')], "the member c.json would be left out"),
        ([("a.txt", "x"), ("a.npy", npy([1, 2]))], "could be its .npy or its .txt members"),
        ([("a.npy", npy([1])), ("b.npy", npy([1])), ("a.txt", "x")], "could be its .npy or its .txt members"),
        ([("a.jpg", "x")], "has no .txt, .json, .json.gz or .npy member, only such as a.jpg"),
        ([("a.json", '{"body": "x"}')], "member a.json: no field 'text'; choose one of ['body']"),
        ([("a.txt", "x"), ("b.txt", b"\xff")], "member b.txt: is not UTF-8"),
        ([("a.json", "[1, 257]")], "member a.json: holds the id 257, and bytes has 257 tokens"),
        ([("a.npy", npy([-100, 1]))], "holds the id -100"),
        ([("a.json", "[1.5]")], "holds [1.5], not text"),
        ([("a.json", "[1]"), ("b.json", '"x"')], "member b.json: holds text, where token ids are expected"),
        ([("a.npy", npy(np.ones((2, 2), int)))], "not one row of token ids"),
        ([("a.npy", npy([1, 2])[:-1])], "member a.npy: is damaged"),
        ([("a.json.gz", gzip.compress(b"[1]", mtime=0)[:-1])], "member a.json.gz: is damaged"),
        ([("a.txt", "x"), ("b.md", "x"), ("c.md", "x")], "b.md would be left out, as 2 of 3 samples have no document"),
        ([("a.txt", "x"), ("a.json", "{}"), ("b.json", "{}")], "b.json would be left out"),
        ([("README.txt", "x"), ("train.jsonl", "{}")], "train.jsonl holds many documents; unpack it"),
        ([("a.parquet", "x"), ("LICENSE", "x")], "a.parquet holds many documents; unpack it"),
        ([*((f"{n}.json", "{}") for n in range(256)), ("0.txt", "x")], "in other members, choose with --member"),
        ([("a.txt", " ")], "hold only empty documents"),
    ],
)
def test_what_cannot_be_read_for_certain_is_named(tmp_path, members, message):
    with refused(message):
        opened(write_tar(tmp_path / "a.tar", members))


def test_chosen_members_are_read_by_their_own_extension_and_must_be_of_one_kind(tmp_path):
    members = [(f"{split}/0.json", json.dumps({"text": split})) for split in ("train", "test")]
    tar = write_tar(
        tmp_path / "a.tar", [*members, ("test/1.txt", "x"), ("b/0.txt", "x"), ("b/0.cls", "3"), ("c.jsonl", "")]
    )
    assert texts(opened(tar, member="train/*")) == ["train"]
    for member, message in (("b/*", "mixed kinds"), ("*/0.[jt]*", "mixed kinds"), ("jsonl", "unpack it")):
        with refused(message):
            opened(tar, member=member)


def test_a_named_file_or_a_tar_that_cannot_be_read_is_not_passed_over(tmp_path):
    tar = text_tar(tmp_path / "a.tar", "a")
    lines = json_lines(tmp_path / "a.jsonl", "b")
    assert texts(tmp_path) == texts(tmp_path / "a.*") == ["a"]
    (tmp_path / "b.tar.lz4").write_bytes(b"x")
    for way, name in (([tar, lines], "a.jsonl"), (tmp_path / "a.{tar,jsonl}", "a.jsonl"), (tmp_path, "b.tar.lz4")):
        with refused(f"{name} is no tar that can be read"):
            opened(way)


@pytest.mark.parametrize("pattern", ["*.tar", "{0..1}.tar"])
def test_a_saved_source_keeps_its_links_and_its_folder_may_have_any_name(tmp_path, monkeypatch, pattern):
    folder = tmp_path / "runs [v1] {a,b}"
    folder.mkdir()
    for n in "01":
        (folder / f"{n}.tar").symlink_to(text_tar(tmp_path / f"blobs/{n}", n))
    monkeypatch.chdir(folder)
    assert texts(pattern) == texts(Source(path=pattern).absolute().path) == ["0", "1"]
    assert texts(Source(path="1.tar").absolute().path) == ["1"]


@pytest.mark.parametrize("printed", [str, lambda ids: str(np.array(ids)), lambda ids: " ".join(map(str, ids))])
def test_printed_ids_are_read_as_the_source_says(tmp_path, printed):
    prose = text_tar(tmp_path / "a.tar", ["[1]", "prose", "[1, 2, 3, 4]"])
    lists = [printed(list(text.encode())) for text in numbered(5)]
    tar = text_tar(tmp_path / "b.tar", [" ", *lists])
    for path in (tar, [prose, tar]):
        with refused("b.tar, member 1.txt: looks like printed token ids"):
            opened(path)
    assert texts(opened(tar, ids=True)) == texts(shard(tmp_path / "out", tar, "--ids")) == numbered(5)
    assert texts(opened(tar, ids=False)) == lists
    assert opened(prose).manifest.fingerprint == opened(prose, ids=False).manifest.fingerprint


def test_a_field_is_read_or_refused(tmp_path):
    tar = write_tar(tmp_path / "a.tar", [("0.txt", "caption"), ("0.json", '{"page": {"body": "all"}}')])
    with refused("which have no field 'body'"):
        opened(tar, field="body")
    assert texts(opened(tar, field="page.body", member="json")) == ["all"]
    assert texts(opened(tar)) == ["caption"]


def test_what_stands_beside_documents_need_not_stand_beside_the_first(tmp_path):
    document = '{"text": "a"}'
    members = [("0.text.json", document), ("1.meta.json", "{}"), ("1.text.json", document)]
    assert texts(opened(write_tar(tmp_path / "a.tar", members))) == ["a", "a"]
    with refused("member 2.meta.json: no field 'text'"):
        opened(write_tar(tmp_path / "b.tar", [*members, ("2.meta.json", "{}")]))


def test_a_member_of_json_lines_is_not_one_document(tmp_path):
    with refused("unpack it, for `longcarry shard --format jsonl`"):
        opened(write_tar(tmp_path / "a.tar", [("AA/wiki_00", '{"text": "a"}\n' * 2)]), member="*")


def test_a_link_is_not_passed_over(tmp_path):
    with tarfile.open(text_tar(tmp_path / "a.tar", "ab"), "a") as tar:
        link = tarfile.TarInfo("d.txt")
        link.type = tarfile.LNKTYPE
        link.linkname = "0.txt"
        tar.addfile(link)
    with refused("member d.txt: is a link"):
        opened(tmp_path / "a.tar")


def test_nothing_is_unpickled_and_no_path_is_run(tmp_path, monkeypatch):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.chdir(tmp_path)
    traps = [(f"a.{kind}", pickle.dumps(Trap())) for kind in ("pkl", "pyd", "pth")] + [("a.npy", npy([Trap()]))]
    tar = write_tar(tmp_path / "pipe:mkdir ran; a.tar", [*traps, ("a.txt", "text")])
    assert texts(opened(tar.name)) == texts(shard(tmp_path / "out", tar.name)) == ["text"]
    with refused("holds object"):
        opened(tar, member="npy")
    with refused("matches no file"):
        opened("pipe:mkdir ran")
    assert not (tmp_path / "ran").exists()


def windows_tar(path, windows):
    return write_tar(path, [(f"{n}.json.gz", gzip.compress(json.dumps(ids).encode())) for n, ids in enumerate(windows)])


def test_token_shards_need_their_tokenizer_stated_and_a_wrong_one_is_noticed(tmp_path, monkeypatch):
    tar = windows_tar(tmp_path / "a.tar", [[5, 0, 6], [7, 8, 0]])
    with refused("hold token ids, and no manifest says whose; name the tokenizer"):
        opened(tar, tokenizer=None)
    monkeypatch.setattr(external, "TOKENS_WITHOUT_EOS", 5)
    with refused("probably another tokenizer's ids"):
        opened(tar)
    as_windows = opened(tar, windows=True)
    as_documents = opened(tar, windows=False)
    assert (as_windows.manifest.tokens, as_documents.manifest.tokens) == (6, 8)


@pytest.mark.parametrize(
    ("arrays", "windows", "read"),
    [
        ([[1, 2], [3, 4]], True, None),
        ([[1, EOS, 2], [3]], True, None),
        ([[1, 2], [3]], False, None),
        ([[EOS, 1, EOS], [2, EOS, EOS], [EOS] * 3], False, [[1], [2]]),
    ],
)
def test_windows_are_told_from_documents(tmp_path, arrays, windows, read):
    corpus = opened(windows_tar(tmp_path / "a.tar", arrays))
    assert corpus.is_packed == windows and documents(corpus) == (read or arrays)


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from([1, 2, EOS]), max_size=6), min_size=1, max_size=6), st.integers(1, 9))
def test_a_window_is_split_at_its_eos_ids_and_nothing_passes_to_the_next(tmp_path_factory, tails, chunk):
    """Each window opens with an id of its own, and is mixed with documents, which open with `d`."""
    folder = tmp_path_factory.mktemp("windows")
    windows = {10 + n: [10 + n, *tail] for n, tail in enumerate(tails)}
    corpora = (
        opened(windows_tar(folder / "a.tar", windows.values()), windows=True),
        opened(text_tar(folder / "b.tar", ["do"])),
    )
    mixture = Mixture(tuple(map(Part, "ab", corpora, (0.7, 0.3))))
    cursor = None
    parts = []
    for _ in range(60 // chunk):
        lane = Lane(mixture, 0, 1, 0, cursor)
        parts.append(np.concatenate(pack([lane], 1, chunk)))
        cursor = lane.cursor
    (tokens, starts, targets) = np.concatenate(parts, 1).tolist()
    at = 0
    while at + 8 < len(tokens):
        whole = windows.get(tokens[at], [*b"do", EOS])
        end = at + len(whole)
        last = MASKED if tokens[at] in windows or tokens[end] in windows else tokens[end]
        assert tokens[at:end] == whole and targets[at:end] == [*whole[1:], last]
        assert starts[at:end] == [True, *(token == EOS for token in whole[:-1])]
        at = end
    held_out = pack([Lane(Mixture.of(corpora[0]), 0, 1, 0, held_out=True)], 1, 60).targets
    assert sorted(held_out[held_out >= 0]) == sorted(token for tail in tails for token in tail)
