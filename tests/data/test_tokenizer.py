"""The rules of docs/tokenizers.md, on tokenizers as real models ship them."""

import json
import pickle
import shutil
import string
from typing import NamedTuple

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from longcarry.configs.errors import UserError
from longcarry.configs.pretrained import file_of
from longcarry.data.prepare.recall import Recall
from longcarry.data.shards.manifest import Manifest
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES, SPEC, Tokenizer, Unencodable, load_tokenizer
from longcarry.data.tokenizer.sizes import token_bytes
from longcarry.launch.saved import vocabulary_of
from longcarry.model.decoder import Decoder
from longcarry.model.hub.export import write_export
from tests.data.made_tokenizers import byte_level, edit, llama2
from tests.data.support import documents, json_lines, npy, opened, shard, text_tar, write_tar
from tests.model.trained import SIZES
from tests.support import shape

pytestmark = pytest.mark.xdist_group("tokenizer")

# Each with the BOS and the EOS that it is to get, and whether decoding gives a text back as it was.
KNOWN = {
    "HuggingFaceTB/SmolLM2-135M": (None, 0, True),  # BPE that lacks some bytes
    "FacebookAI/roberta-base": (0, 50260, True),  # BPE in an early form, with `<|endoftext|>` as a plain token
    "google-t5/t5-small": (None, 1, False),  # Unigram whose pieces include `</s>`
    "google-bert/bert-base-uncased": (101, 102, False),  # WordPiece
    llama2: (1, 2, False),
    byte_level: (None, 320, False),
}
SPELT = ["<s>", "</s>", "<unk>", "<pad>", "[SEP]", "[CLS]", "[UNK]", "<|endoftext|>", "<|im_end|>", "<extra_id_0>"]
PLAIN = ["the", " document", " 2023", "\n\n1", "  ", "\t", "\r\n", "é", "e\u0301", "<tool_call>", "水車", "🙂", "\x04"]
FRAGMENTS = st.sampled_from(PLAIN) | st.text(string.ascii_letters + " .,", max_size=12) | st.text(max_size=2)
PLAIN_TEXTS = st.lists(FRAGMENTS, max_size=6).map("".join)
TEXTS = st.lists(FRAGMENTS | st.sampled_from(SPELT), max_size=6).map("".join)


class Case(NamedTuple):
    tokenizer: Tokenizer
    stock: tokenizers.Tokenizer
    known: tuple


@pytest.fixture(scope="module", params=KNOWN, ids=lambda name: getattr(name, "__name__", name))
def case(request, tmp_path_factory):
    name = str(request.param(tmp_path_factory.mktemp("made"))) if callable(request.param) else request.param
    stock = tokenizers.Tokenizer.from_file(str(file_of(name, SPEC)))
    stock.no_truncation()
    if isinstance(stock.model, tokenizers.models.BPE):
        stock.model.dropout = None
    return Case(load_tokenizer(name), stock, KNOWN[request.param])


def test_a_text_is_refused_or_encoded_whole_in_one_way_and_without_special_ids(case):
    tokenizer, stock, (bos, eos, is_lossless) = case
    special = {number for number, token in stock.get_added_tokens_decoder().items() if token.special}
    in_a_worker = pickle.loads(pickle.dumps(tokenizer))
    assert (tokenizer.bos_id, tokenizer.eos_id) == (bos, eos)

    @settings(max_examples=150)
    @given(TEXTS)
    @example("a </s> b</s><s><|endoftext|> [SEP]")
    @example("a\x04b")
    def check(text):
        (ids,) = tokenizer.try_encode([text])
        again = in_a_worker.try_encode(["the", text])[1]
        assert str(ids) == str(again)
        if isinstance(ids, Unencodable):
            stock.encode_special_tokens = True
            theirs = stock.encode(text, add_special_tokens=False).ids
            assert special & set(theirs) or not theirs or (is_lossless and stock.decode(theirs) != text)
            return
        opening = [] if bos is None else [bos]
        body = ids.tolist()[len(opening) :]
        assert ids.tolist()[: len(opening)] == opening and not special & set(body)
        if is_lossless:
            assert tokenizer.decode(body) == text
        if not any(token in text for token in SPELT):
            assert body == stock.encode(text, add_special_tokens=False).ids

    check()


def test_transformers_gives_the_ids_of_training_and_the_export_has_the_same_tokenizer(case, tmp_path):
    tokenizer = case.tokenizer
    decoder = Decoder(shape(**SIZES, dsrn=None, moda=None, sinks=0))  # stock, so Qwen2's class would be chosen
    weights = decoder.state_dict()
    write_export(tmp_path, decoder.config, lambda name, _: weights[name], vocabulary_of(tokenizer), "")
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.eos_token_id == tokenizer.eos_id and len(theirs) == tokenizer.vocab_size
    assert load_tokenizer(str(tmp_path)).record.gives_the_ids_of(tokenizer.record)

    @given(PLAIN_TEXTS)
    @example("In 1859,\n\n1. the document " * 9)
    def check(text):
        (ids,) = tokenizer.try_encode([text])
        assert isinstance(ids, Unencodable) or theirs(text).input_ids == ids.tolist()

    check()
    theirs.save_pretrained(tmp_path / "again")
    assert load_tokenizer(str(tmp_path / "again")).record.gives_the_ids_of(tokenizer.record)


def test_a_long_text_has_the_ids_that_it_would_have_in_one_piece(case, monkeypatch):
    texts = ["The 12 mills, by the river.\n" * 200, "".join(np.random.default_rng(0).choice(list("acgt"), 4000))]
    whole = case.tokenizer.try_encode(texts)
    monkeypatch.setattr("longcarry.data.tokenizer.codec.PIECE", 1024)
    for ids, expected in zip(case.tokenizer.try_encode(texts), whole, strict=True):
        assert isinstance(ids, Unencodable) if isinstance(expected, Unencodable) else np.array_equal(ids, expected)


def test_tokens_stand_for_the_bytes_of_their_text(case):
    text = "the unbelievable document is in a mill"
    size = token_bytes(case.tokenizer)[case.tokenizer.encode([text])[0]].sum()
    assert size - len(text) in (0, 1)  # some put a space first


def test_qwen2s_class_is_named_only_where_it_changes_no_id(tmp_path):
    assert vocabulary_of(load_tokenizer(str(byte_level(tmp_path)))).settings["tokenizer_class"] == "Qwen2Tokenizer"
    edit(tmp_path, lambda tree: tree.update(normalizer=None))
    assert vocabulary_of(load_tokenizer(str(tmp_path))).settings["tokenizer_class"] == "PreTrainedTokenizerFast"


def written_otherwise(tree):
    tree["model"]["merges"] = [" ".join(merge) for merge in tree["model"]["merges"]]
    tree["model"] |= {"continuing_subword_prefix": "", "dropout": None}
    tree["normalizer"] = {"type": "Sequence", "normalizers": [tree["normalizer"]]}
    tree["pre_tokenizer"]["pretokenizers"][1]["trim_offsets"] = False
    tree["added_tokens"][1]["content"] = "<|renamed|>"
    tree["added_tokens"].append(tree["added_tokens"][0] | {"id": 323, "content": "<pad>"})
    tree["decoder"] = tree["truncation"] = None


def test_a_tokenizer_that_is_only_written_otherwise_is_the_same(tmp_path):
    before = load_tokenizer(str(byte_level(tmp_path)))
    after = load_tokenizer(str(edit(tmp_path, written_otherwise)))
    assert after.record.gives_the_ids_of(before.record) and after.fingerprint != before.fingerprint
    assert np.array_equal(*(one.encode(["document 7: la é"])[0] for one in (before, after)))


def favour_short_pieces(tree):
    tree["model"]["vocab"] = [[piece, -(len(piece) ** 2.0)] for piece, _ in tree["model"]["vocab"]]


@pytest.mark.parametrize(
    ("origin", "change"),
    [
        ("google-t5/t5-small", favour_short_pieces),
        ("google-bert/bert-base-uncased", lambda tree: tree["model"].update(continuing_subword_prefix="")),
        ("google-bert/bert-base-uncased", lambda tree: tree["normalizer"].update(strip_accents=False)),
        (llama2, lambda tree: tree["model"].update(byte_fallback=False)),
        (llama2, lambda tree: tree.update(post_processor=None)),
        (byte_level, lambda tree: tree["model"]["merges"].clear()),
        (byte_level, lambda tree: tree["added_tokens"][2].update(lstrip=True)),
        (byte_level, lambda tree: tree["added_tokens"][2].update(special=True)),
    ],
)
def test_a_tokenizer_that_gives_other_ids_is_another(tmp_path, origin, change):
    if callable(origin):
        origin(tmp_path)
    else:
        shutil.copyfile(file_of(origin, SPEC), tmp_path / SPEC)
    before = load_tokenizer(str(tmp_path))
    after = load_tokenizer(str(edit(tmp_path, change)))
    texts = ["the document, retokenised: é", "la <tool_call>"]
    assert str(before.try_encode(texts)) != str(after.try_encode(texts))
    assert not after.record.gives_the_ids_of(before.record)


def test_shard_names_a_document_that_would_lose_text_and_can_skip_it(tmp_path, capsys):
    folder = byte_level(tmp_path / "tokenizer", alphabet=False)
    lines = json_lines(tmp_path / "a.jsonl", ["la end", "la 水", "end"])
    with pytest.raises(SystemExit, match=r"a\.jsonl, line 2: holds '水' \(U\+6C34\), which the tokenizer cannot"):
        shard(tmp_path / "out", lines, tokenizer=folder)
    out = shard(tmp_path / "out", lines, "--skip-bad", tokenizer=folder)
    assert list(map(load_tokenizer(str(folder)).decode, documents(out))) == ["la end", "end"]
    assert Manifest.read(out).skipped == 1 and "line 2" in capsys.readouterr().err


def test_a_word_that_is_too_long_and_a_text_that_vanishes_are_refused():
    long, vanishing = load_tokenizer("google-bert/bert-base-uncased").try_encode([f"a {'b' * 101}", "\x04"])
    assert "cannot spell, at 'bbb" in str(long) and "only text that the tokenizer removes" in str(vanishing)


def test_tokens_may_hold_spaces(tmp_path):
    model = tokenizers.models.BPE({"<|endoftext|>": 0, "a": 1, " ": 2, " a": 3}, [(" ", "a")])
    tokenizers.Tokenizer(model).save(str(tmp_path / SPEC))
    assert load_tokenizer(str(tmp_path)).encode(["a a"])[0].tolist() == [1, 3]


def test_an_eos_that_the_user_chose_never_comes_from_text(tmp_path):
    tokenizer = load_tokenizer(str(byte_level(tmp_path)), "<tool_call>")
    ids = tokenizer.encode(["la<tool_call>"])[0].tolist()
    assert tokenizer.eos_id not in ids and tokenizer.decode(ids) == "la<tool_call>"


def test_a_stream_of_text_goes_on_after_bytes_that_are_no_character(tmp_path):
    tokenizer = load_tokenizer(str(llama2(tmp_path)))
    prompt, rest = (ids.tolist() for ids in tokenizer.encode(["la", "end 水"]))
    stray = [tokenizer.spec().ids[token] for token in ("<0x77>", "<0xFF>")]
    assert "".join(tokenizer.decode_stream(prompt, [*stray, *rest[1:]])) == "w\ufffd end 水"


def test_every_way_to_make_documents_gives_each_one_bos(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGCARRY_CACHE", str(tmp_path / "cache"))
    folder = llama2(tmp_path / "tokenizer")
    tokenizer = load_tokenizer(str(folder))
    expected = tokenizers.Tokenizer.from_file(str(folder / SPEC)).encode("la end").ids
    write_shards([np.array(expected), np.array(expected[1:])], tmp_path / "written", tokenizer)
    sharded = shard(tmp_path / "out", json_lines(tmp_path / "a.jsonl", ["la end"] * 2), tokenizer=folder)
    text = opened(text_tar(tmp_path / "a.tar", ["la end"] * 2), tokenizer=folder)
    for corpus in (opened(tmp_path / "written"), opened(sharded), text):
        assert documents(corpus) == [expected] * 2 and corpus.manifest.tokenizer.bos_id == expected[0] == 1
    assert np.flatnonzero(Recall(tokenizer).document(0, 50) == 1).tolist() == [0]
    for ids, bos in ((expected, 1), (expected[1:], None)):
        tar = write_tar(tmp_path / f"{bos}.tar", [("0.npy", npy(ids))])
        assert opened(tar, tokenizer=folder).manifest.tokenizer.bos_id == bos


def test_a_bos_that_only_the_settings_ask_for_is_added(tmp_path):
    for asked, bos in ((True, 1), (False, None)):
        edit(llama2(tmp_path, add_bos_token=asked), lambda tree: tree.update(post_processor=None))
        assert load_tokenizer(str(tmp_path)).bos_id == bos


def test_a_folder_of_shards_gives_its_own_eos_and_may_be_named_from_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    byte_level(tmp_path / "tokenizer")
    lines = json_lines(tmp_path / "a.jsonl", ["la"])
    first = Manifest.read(shard(tmp_path / "first", lines, "--eos=<|im_end|>", tokenizer="~/tokenizer"))
    second = Manifest.read(shard(tmp_path / "second", lines, tokenizer="~/first"))
    assert second.tokenizer.gives_the_ids_of(first.tokenizer) and second.tokenizer.eos_id == 321
    assert load_tokenizer(str(shard(tmp_path / "bytes", lines))) is BYTES


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", "{", "tokenizer.json of .* is damaged"),
        ("tokenizer.json", "{}", "tokenizer.json of .* cannot be read"),
        ("tokenizer_config.json", "[]", "tokenizer_config.json of .* is damaged"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "neither an id nor a list of ids"),
        ("config.json", json.dumps({"longcarry": {"tokenizer": {"eos_id": 2}}}), "no whole record of a tokenizer"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, content, message):
    (llama2(tmp_path) / file).write_text(content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(str(tmp_path))
