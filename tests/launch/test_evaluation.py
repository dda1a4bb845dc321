"""`longcarry eval` and the trainer's held-out figures, against one document at a time."""

import json
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from longcarry.data.prepare.recall import KEYS, Recall
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES, load_tokenizer
from longcarry.data.tokenizer.sizes import token_bytes
from longcarry.launch.cli import main
from longcarry.launch.saved import open_model
from longcarry.model.state import State
from tests.launch.ranks import command, metrics, train
from tests.runs import counting_documents

pytestmark = pytest.mark.xdist_group("evaluation")


@pytest.fixture(scope="module")
def run(config_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluated")
    options = ["train.zero=3", "eval.every=6", "eval.pictures=true", "eval.recall=[20]", "eval.prompts=[abc]"]
    train(config_file, folder, *options, "eval.sample_tokens=5", "train.carry=none", ranks=2)
    return folder


def evaluated(run, data, out, *options, ranks=1):
    job = command(ranks, "eval", run, "--data", data, "--out", out, "--lanes", 5, "--recall", 20, *options)
    assert not job.failed, job.output
    return json.loads((out / "eval.json").read_text()), job.output


@torch.no_grad()
def logits_of(model, document, forgetful=False):
    """A window at a time."""
    state = State.zeros(model.config, 1)
    logits = []
    tokens = torch.tensor(document.astype(int))[None]
    for begin in range(0, len(document), model.config.window):
        if forgetful:
            cleared = (one.of(one.cache, {key: 0 * x for key, x in one.memories.items()}) for one in state.layers)
            state = state._replace(layers=tuple(cleared))
        part = tokens[:, begin : begin + model.config.window]
        output = model(part, begin + torch.arange(part.shape[1])[None] == 0, state)
        logits = [*logits, output.logits[0]]
        state = output.state
    return torch.cat(logits)


def test_the_figures_are_those_of_each_document_alone_on_any_ranks_and_chunks(run, config_file, tmp_path):
    data = config_file.parent / "validation"
    model, _ = open_model(str(run))
    record, output = evaluated(run, data, tmp_path, "--chunk", 21, "--micro-batch", 1, "--recall", ranks=3)
    documents = counting_documents(9, seed=1)
    for key, forgetful in (("loss", False), ("cleared_loss", True)):
        losses = [
            F.cross_entropy(logits_of(model, one, forgetful), torch.tensor([*one[1:], 256]), reduction="none")
            for one in documents
        ]
        for point in record["by_position"][1:]:  # a first token is predicted from the document before it
            expected = torch.cat([loss[point["from"] - 1 : point["to"]] for loss in losses])
            assert (point["tokens"], point[key]) == (len(expected), pytest.approx(expected.mean().item(), rel=1e-5))
    size = sum(map(len, documents))
    assert (record["tokens"], record["by_position"][0]["tokens"]) == (size + 9, 9)
    assert record["bits_per_byte"] == pytest.approx(record["loss"] * (size + 9) / size / math.log(2))
    assert record["share_past_window"] == pytest.approx(
        sum(max(0, len(d) - 8) for d in documents) / (size + 9), abs=0.03
    )
    assert abs(record["memory_gain"]) > 1e-4 and f"perplexity {math.exp(record['loss']):.2f}" in output
    assert (tmp_path / "eval.png").read_bytes().startswith(b"\x89PNG")
    for name in ("loss", "bits_per_byte", "memory_gain"):
        assert metrics(run)[-1][f"val_{name}"] == pytest.approx(record[name], abs=1e-5)


def test_the_probe_scores_the_answer_alone(run, config_file, tmp_path):
    record, _ = evaluated(run, config_file.parent / "validation", tmp_path, "--chunk", 13, "--micro-batch", 5, ranks=2)
    documents = [Recall(BYTES).document(key, distance) for key in range(len(KEYS)) for distance in range(20, 24)]
    model = open_model(str(run))[0]
    answers = torch.tensor([int(document[-1]) for document in documents])
    logits = torch.stack([logits_of(model, document[:-1])[-1] for document in documents])
    (point,) = record["recall"]
    assert point["loss"] == pytest.approx(F.cross_entropy(logits, answers).item(), rel=1e-5)
    assert point["accuracy"] == (logits.argmax(1) == answers).double().mean() == metrics(run)[-1]["val/recall/20"]


def test_the_trainer_logs_a_picture_and_samples(run, capfd):
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [image.step for image in board.Images("held_out")] == [6]
    main(["generate", str(run), "--prompt", "abc", "--tokens", "5"])
    (sample,) = board.Tensors("samples/0/text_summary")
    assert sample.tensor_proto.string_val[0].decode().split() == capfd.readouterr().out.split()


def test_shards_of_another_tokenizer_are_refused(run, tmp_path):
    write_shards(
        [np.arange(9)], tmp_path / "other", BYTES._replace(name="other", fingerprint="other", identity="other")
    )
    job = command(1, "eval", run, "--data", tmp_path / "other", "--out", tmp_path / "out")
    assert job.failed and "the tokenizer other and EOS 256, which are not the model's" in job.output


def test_the_recall_task_states_its_key_once_at_the_distance_asked_for(tmp_path):
    main(["recall", "--out", str(tmp_path), "--documents", "300", "--nearest", "40", "--furthest", "44"])
    corpus = Corpus(tmp_path, 1)
    texts = [bytes(one.tolist()).decode() for span in range(corpus.spans) for one in corpus.read(span)]
    found = [re.fullmatch(r"The key is (.)(?: \1)+(\. Rain[a-z .]*(?:Rain[a-z .]*)*The key is \1)", t) for t in texts]
    assert len(texts) == 300 and {match[1] for match in found} == set(KEYS)
    assert {len(match[2]) for match in found} == set(range(40, 45))


@pytest.mark.parametrize("kind", ["ByteLevel", "Metaspace"])
def test_tokens_add_up_to_the_bytes_of_their_text(tmp_path, kind):
    text = " größer 漢字 than the 🙂 other" * 3
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = getattr(pre_tokenizers, kind)()
    made.decoder = getattr(decoders, kind)()
    made.train_from_iterator([text], trainers.BpeTrainer(vocab_size=35, special_tokens=["<|endoftext|>"]))
    made.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path))
    sizes = token_bytes(tokenizer)
    assert sizes[tokenizer.encode([text])[0]].sum() == len(text.encode()) and sizes[tokenizer.eos_id] == 0
