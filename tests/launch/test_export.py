"""convert, export and generate, from the command line."""

import json
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
import tokenizers
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from longcarry.configs.errors import UserError
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES, load_tokenizer
from longcarry.kernels.checks import relative_error
from longcarry.launch.cli import main
from longcarry.launch.saved import open_model
from longcarry.model.decoder import Decoder
from tests.launch.ranks import command, train
from tests.model.trained import BOTH, SIZES, export, load, logits_of, random_model, random_tokens
from tests.support import lively, shape

DOCUMENT = torch.arange(60)[None] % 50 + 3
FRESH = """
import sys
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained("export", trust_remote_code=True)
save_file({"logits": model(load_file("tokens")["tokens"]).logits}, "logits")
assert "deepspeed" not in sys.modules
"""


def longcarry(*arguments):
    main(list(map(str, arguments)))


def word_tokenizer(folder, prefix="w"):
    """It declares a chat model's EOS, and a class that would rebuild it."""
    words = {"<turn>": 0, "<unknown>": 1, "<end>": 2} | {f"{prefix}{n}": n for n in range(3, 60)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unknown>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "<turn>", "tokenizer_class": "GPT2Tokenizer"})
    )
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """From trained weights, under ZeRO-3, on copies of one document. Its source and its shards are then gone."""
    folder = tmp_path_factory.mktemp("run")
    original = random_model(tie_word_embeddings=True)
    tokenizer = word_tokenizer(folder / "words")
    original.save_pretrained(shutil.copytree(tokenizer, folder / "source"))
    write_shards([DOCUMENT[0].numpy()] * 8, folder / "shards", load_tokenizer(str(tokenizer), "<end>"))
    config = {
        "model": {"init_from": f"{folder}/source", "window": 64},
        "data": {"train": f"{folder}/shards", "lanes": 2, "chunk": 61},
        "train": {"steps": 2, "zero": 3, "precision": "fp32"},
        "optimizer": {"lr": 0.01},
        "checkpoint": {"every": 1},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    train(folder / "run.yaml", folder / "run", *BOTH, ranks=2)
    for name in ("source", "words"):
        (folder / name).rename(folder / f"moved-{name}")
    lines = train(folder / "run/config.yaml", folder / "run", "train.steps=3")
    shutil.rmtree(folder / "shards")
    return folder / "run", [line["loss"] for line in lines], original


def loss_of(logits_by):
    """Of a step: the document and its EOS, whose target is the next document's first token."""
    row = torch.cat([DOCUMENT[0], torch.tensor([2]), DOCUMENT[0, :1]])
    return F.cross_entropy(logits_by(row[None, :-1])[0], row[1:]).item()


def test_a_run_starts_at_its_sources_loss_and_any_checkpoint_exports_at_the_trainers(run, tmp_path):
    folder, losses, original = run
    assert losses[0] == pytest.approx(loss_of(lambda tokens: original(tokens).logits), rel=1e-5)
    longcarry("export", folder / "checkpoints/step-00000002", "--out", tmp_path)
    assert losses[2] == pytest.approx(loss_of(lambda tokens: load(tmp_path)(tokens).logits), rel=1e-5)
    assert losses[2] < losses[0]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True)
    assert (tokenizer("w7 w9").input_ids, tokenizer.eos_token_id) == ([7, 9], 2)
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == [2, 0]
    card = (tmp_path / "README.md").read_text()
    assert "for 2 steps" in card and "Echo-DSRN" in card and str(folder.parent) not in card


def test_a_fresh_process_reproduces_the_trainers_logits_over_several_windows(run, tmp_path):
    longcarry("export", run[0], "--out", tmp_path / "export")
    tokens = random_tokens(1, 5 * 64)
    save_file({"tokens": tokens}, tmp_path / "tokens")
    subprocess.run([sys.executable, "-c", FRESH], cwd=tmp_path, check=True)
    expected = logits_of(open_model(str(run[0]))[0], tokens)
    assert relative_error(load_file(tmp_path / "logits")["logits"], expected) < 1e-5


def test_export_takes_only_the_runs_tokenizer_and_whole_weights(run, tmp_path):
    copy = shutil.copytree(run[0], tmp_path / "run", ignore=shutil.ignore_patterns("tokenizer"))
    out = tmp_path / "out"
    with pytest.raises(SystemExit, match="--tokenizer says where else"):
        longcarry("export", copy, "--out", out)
    with pytest.raises(SystemExit, match="is not the tokenizer that the model was trained with"):
        longcarry("export", copy, "--out", out, "--tokenizer", word_tokenizer(tmp_path / "other", "v"))
    longcarry("export", copy, "--out", out, "--tokenizer", run[0].parent / "moved-words")
    weight = copy / "checkpoints/step-00000003/weights/norm.weight.safetensors"
    weight.write_bytes(weight.read_bytes()[:-1] + b"\x00")
    with pytest.raises(SystemExit, match=r"norm\.weight\.safetensors is damaged"):
        longcarry("export", copy, "--out", tmp_path / "again", "--tokenizer", out)
    shutil.rmtree(copy / "checkpoints")
    (copy / "checkpoints").mkdir()
    with pytest.raises(SystemExit, match="has no checkpoint yet"):
        longcarry("export", copy, "--out", tmp_path / "again")


def test_convert_reports_what_it_adds_and_continues_as_the_original(tmp_path, capsys):
    original = random_model()
    prompt = random_tokens(2, 20)
    original.save_pretrained(tmp_path / "source")
    longcarry("convert", tmp_path / "source", "--out", tmp_path / "out", *BOTH)
    dsrn = 2 * (3 * 32**2 + 3 * 32 * 8 + 3 * 32 + 3 * 8)
    moda = 7 * (4 * 32 + 8) + 3 * 2 * 16 * 32
    said = capsys.readouterr().out
    assert "window 96, 4 sinks" in said and f"DSRN {dsrn:,}" in said and f"MoDA {moda:,}" in said
    ours, theirs = (model.generate(prompt, max_new_tokens=30) for model in (load(tmp_path / "out"), original))
    assert torch.equal(ours, theirs)


def test_smollm2_from_the_hub_keeps_its_logits_and_its_continuation(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    text = "Books:\n\n1. In 1859, Charles Darwin argued"
    longcarry("convert", name, "--out", tmp_path, "model.dsrn={}", "model.moda.depth_kv_heads=3")
    tokens = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True)(text, return_tensors="pt").input_ids
    assert tokens[0].tolist() == AutoTokenizer.from_pretrained(name)(text).input_ids
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).generate(tokens, **options)
    ours = load(tmp_path).generate(tokens, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert relative_error(torch.cat(ours.logits), torch.cat(theirs.logits)) < 1e-4
    shutil.rmtree(tmp_path)


def test_generate_streams_what_transformers_generates_from_the_export(run, tmp_path, capfd):
    longcarry("export", run[0], "--out", tmp_path)
    tokens = load(tmp_path).generate(torch.tensor([[7, 8]]), max_new_tokens=9, suppress_tokens=list(range(60, 264)))[0]
    words = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    capfd.readouterr()
    longcarry("generate", run[0], "--prompt", "w7 w8", "--tokens", 9)
    assert capfd.readouterr().out == " ".join(map(words.id_to_token, tokens.tolist())) + "\n"


@torch.no_grad()
def test_generate_writes_whole_characters_and_stops_at_an_eos(tmp_path, capfd):
    decoder = Decoder(shape(**SIZES, tie_word_embeddings=False))
    chain = [*"a語".encode(), BYTES.eos_id, ord("b")]
    for weight in decoder.layers.parameters():
        weight.zero_()
    for channel, (token, following) in enumerate(pairwise(chain)):
        decoder.embed_tokens.weight[token, channel] = decoder.lm_head.weight[following, channel] = 1
    longcarry("generate", export(decoder, tmp_path), "--prompt", "a")
    assert capfd.readouterr().out == "a語\n"


def test_generate_samples_by_its_seed(tmp_path, capfd):
    export(lively(shape(**SIZES)), tmp_path)
    texts = []
    for seed in (0, 0, 1):
        longcarry("generate", tmp_path, "--prompt", "é", "--temperature", 50, "--seed", seed, "--tokens", 40)
        texts.append(capfd.readouterr().out)
    assert texts[0] == texts[1] != texts[2] and texts[0].startswith("é")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "the prompt is empty"),
        (["--prompt", "\udcff"], "not UTF-8"),
        (["--prompt", "a", "--temperature", "-1"], "must be 0 or more"),
        (["--prompt", "a", "--top-k", "5"], "give a --temperature too"),
        (["--prompt", "a", "--tokenizer", BYTES.name], "is not the tokenizer"),
    ],
    ids=ascii,
)
def test_generate_names_a_mistake(run, arguments, message):
    with pytest.raises(SystemExit, match=message):
        longcarry("generate", run[0], *arguments)


def test_shards_that_a_source_cannot_read_are_refused_before_training(config_file, tmp_path):
    source = word_tokenizer(tmp_path / "source")
    random_model().save_pretrained(source)
    (source / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    config = {"model": {"init_from": str(source)}, "data": {"lanes": 1, "chunk": 8}, "train": {"steps": 1}}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    arguments = [str(tmp_path / "run.yaml"), f"data.train={config_file.parent}/train", f"run_dir={tmp_path}/run"]
    with pytest.raises(SystemExit, match="the tokenizer bytes, which is not that of"):
        main(["check", *arguments])
    assert "the tokenizer bytes, which is not that of" in command(1, "train", *arguments).output


@pytest.mark.parametrize(
    ("changes", "message"), [({}, "weights do not fit its config"), ({"dsrn": None, "moda": None}, "logits differ")]
)
def test_an_export_that_loses_a_memory_or_the_sinks_is_not_kept(tmp_path, monkeypatch, changes, message):
    monkeypatch.setattr("longcarry.model.hub.export.is_stock", lambda model: True)
    with pytest.raises(UserError, match=message):
        export(lively(shape(vocab_size=264, **changes)), tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []
