"""A tokenizer goes with its model: through training, evaluation, generation, conversion and export."""

import json
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config, load_conversion
from longcarry.data.shards.manifest import Manifest
from longcarry.data.tokenizer import BYTES, load_tokenizer
from longcarry.launch.cli import main
from longcarry.launch.corpora import open_corpora
from longcarry.launch.saved import check_source, find_model
from tests.data.made_tokenizers import byte_level, edit, llama2
from tests.data.support import documents, json_lines, shard, text_tar
from tests.launch.ranks import command, train, try_to_train
from tests.model.trained import load, random_model
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("pairing")

TEXT = "document 7: la la end"
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
STOP_IDS = [2, 0, 3]


def longcarry(*arguments):
    main(list(map(str, arguments)))


def chat_model(folder):
    model = random_model("llama", vocab_size=352, num_hidden_layers=1)
    model.lm_head.weight.data[:259] = 0  # so that it writes neither lone bytes nor special tokens
    model.generation_config.eos_token_id = STOP_IDS
    model.save_pretrained(llama2(folder))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return model


def assert_keeps_the_chat_models_habits(folder, ids):
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    assert tokenizer(TEXT).input_ids == ids and ids[0] == tokenizer.bos_token_id == 1
    assert tokenizer.apply_chat_template([{"role": "user", "content": "la"}], tokenize=False) == "<s>la</s>"
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == STOP_IDS


def saved_anew(folder):
    """The same ids, in a file with another fingerprint."""

    def nest(tree):
        tree["normalizer"] = {"type": "Sequence", "normalizers": [tree["normalizer"]]}

    return edit(folder, nest)


def test_a_run_keeps_the_bos_the_template_and_the_stop_ids_of_its_source(tmp_path, capfd):
    source = tmp_path / "source"
    original = chat_model(source)
    base = saved_anew(llama2(tmp_path / "base"))  # which has no template and no stop ids
    shards = shard(tmp_path / "shards", json_lines(tmp_path / "a.jsonl", [TEXT] * 4), tokenizer=base)
    ids = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(TEXT).ids
    config = {
        "model": {"init_from": str(source), "window": 64},
        "data": {"train": str(shards), "lanes": 1, "chunk": len(ids) + 1},
        "train": {"steps": 1, "precision": "fp32", "kernels": "portable"},
        "eval": {"prompts": [TEXT], "sample_tokens": 6},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    (first,) = train(tmp_path / "run.yaml", tmp_path / "run")
    row = torch.tensor([*ids, 2, 1])
    assert first["loss"] == pytest.approx(F.cross_entropy(original(row[None, :-1]).logits[0], row[1:]).item(), rel=1e-5)

    longcarry("convert", source, "--out", tmp_path / "converted")
    assert_keeps_the_chat_models_habits(tmp_path / "converted", ids)
    shutil.rmtree(source)
    train(tmp_path / "run/config.yaml", tmp_path / "run", "train.steps=2")
    longcarry("export", tmp_path / "run", "--out", tmp_path / "export")
    assert_keeps_the_chat_models_habits(tmp_path / "export", ids)

    no_tokens = list(range(load_tokenizer(str(base)).vocab_size, 352))
    tokens = load(tmp_path / "export").generate(torch.tensor([ids]), max_new_tokens=6, suppress_tokens=no_tokens)[0]
    expected = load_tokenizer(str(base)).decode([token for token in tokens[1:].tolist() if token not in STOP_IDS])
    sample = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Tensors("samples/0/text_summary")[-1]
    assert sample.tensor_proto.string_val[0].decode().split() == expected.split()
    capfd.readouterr()
    longcarry("generate", tmp_path / "run", "--prompt", TEXT, "--tokens", 6)
    generated = capfd.readouterr().out.removesuffix("\n")
    assert generated != TEXT and generated == expected


def test_a_model_without_a_tokenizer_is_paired_with_nothing_until_it_is_given_one(tmp_path, config_file):
    source = tmp_path / "source"
    random_model(eos_token_id=[256, 10]).save_pretrained(source)
    with pytest.raises(UserError, match="cannot be checked against it"):
        check_source(load_conversion(str(source)).model, BYTES.record)
    arguments = ["eval", source, "--data", config_file.parent / "validation", "--out", tmp_path / "eval"]
    assert "name the model's tokenizer with --tokenizer" in command(1, *arguments).output
    assert "was made with the tokenizer bytes" in command(1, *arguments, "--tokenizer", llama2(tmp_path / "a")).output
    longcarry("convert", source, "--out", tmp_path / "out", "--tokenizer", "bytes")
    check_source(load_conversion(str(tmp_path / "out")).model, BYTES.record)
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"] == [256, 10]


def test_text_that_the_tokenizer_cannot_spell_is_refused_before_a_run_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGCARRY_CACHE", str(tmp_path / "cache"))
    keys = [f"data.tokenizer={byte_level(tmp_path / 'narrow', alphabet=False)}", "model.vocab_size=330"]
    keys += [f"run_dir={tmp_path}/run"]
    good = text_tar(tmp_path / "good.tar", ["la end"])
    bad = text_tar(tmp_path / "bad.tar", ["la end " * 20_000, "la 水"])
    with pytest.raises(UserError, match=r"bad\.tar.*1\.txt: holds '水'"):
        open_corpora(load_config("tiny", [*keys, f"data.train={bad}"]), tmp_path)
    with pytest.raises(UserError, match=r"eval\.prompts holds '水'"):
        open_corpora(load_config("tiny", [*keys, f"data.train={good}", "eval.prompts=[水]"]), tmp_path)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Version 1, with a tokenizer that has a BOS: a source, shards, a tar of text, a run on both, and two exports."""
    with tarfile.open(ROOT / "tests/fixtures/tokenizer-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LONGCARRY_CACHE", str(tmp_path / "cache"))
    return tokenizers.Tokenizer.from_file("source/tokenizer.json").encode(TEXT).ids


def test_a_run_of_version_1_resumes_and_exports_without_the_bos_that_it_never_had(released, tmp_path):
    saved_anew(Path("source"))
    longcarry("export", "run", "--out", "before", "--tokenizer", "source")
    job = try_to_train("config.yaml", "run", "train.steps=3", LONGCARRY_CACHE=str(tmp_path / "cache"))
    assert not job.failed and "resuming from" in job.output, job.output
    longcarry("export", "run", "--out", "after")
    for folder in ("before", "after"):
        assert AutoTokenizer.from_pretrained(folder, trust_remote_code=True)(TEXT).input_ids == released[1:]
    mixture, _ = open_corpora(load_config("config.yaml"), tmp_path / "run")
    assert all(1 not in document for part in mixture.parts for document in documents(part.corpus))


def test_shards_of_version_1_suit_only_models_that_had_no_bos(released):
    old = Manifest.read("shards").tokenizer
    new = Manifest.read(shard("new", "a.jsonl", tokenizer=saved_anew(Path("source")))).tokenizer
    assert new.splits_text_as(old) and not new.gives_the_ids_of(old)
    for model, suits, other in (("source", new, old), ("converted", new, old), ("export", old, new)):
        check_source(load_conversion(model).model, suits)
        with pytest.raises(UserError, match=r"was trained with.* BOS") as refusal:
            check_source(load_conversion(model).model, other)
        advice = shlex.split(re.search("shard again with (.*)", str(refusal.value))[1])
        assert Manifest.read(shard(f"for-{model}", "a.jsonl", *advice, tokenizer=None)).tokenizer.gives_the_ids_of(
            suits
        )
    assert find_model("run").tokenizer.gives_the_ids_of(old)
    assert documents(shard("more", "a.jsonl", tokenizer="shards")) == documents("shards")
    assert "which are not the model's" in command(1, "eval", "run", "--data", "new").output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("export run --out a.jsonl", "is not an empty folder"),
        ("export ~nobody-at-all/run --out out", "is not a folder"),
        ("export config.yaml --out out", "is a file; name the folder"),
        ("export run --out out --tokenizer source/tokenizer.json", "is a file; name the folder"),
        ("convert source --out out model.eos_token_id=350", "no token with the id 350"),
        ("recall --out out --tokenizer run", "cannot get tokenizer.json"),
        ("recall --out out --furthest 99999999999999", "may be at most"),
        ("generate run --prompt a --seed 99999999999999999999999", "must fit in 64 bits"),
    ],
)
def test_a_mistake_is_named(released, arguments, message):
    with pytest.raises(SystemExit, match=message):
        longcarry(*arguments.split())
    assert not Path("out").exists()
