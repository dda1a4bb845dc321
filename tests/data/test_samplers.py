"""Few and long documents among many lanes."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config
from longcarry.data.loader.batches import pack
from longcarry.data.loader.lanes import MASKED, Lane
from longcarry.data.loader.layout import assign_lanes
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.repeats import repeats
from longcarry.data.loader.samplers import RoundRobinSampler, for_training
from longcarry.data.shards import long_documents
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.external import ExternalCorpus
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from longcarry.launch.plan.summary import summary
from tests.data.simulated import books, follow, mixed, simulated_corpus
from tests.data.support import flip, npy, opened, text_tar, write_tar

EOS = 0
WIDE = BYTES._replace(vocab_size=2**31, eos_id=EOS)
LENGTHS = {
    "one file": [50_000_000],
    "20 files": np.random.default_rng(0).lognormal(15, 1, 20),
    "500 books": books(500),
    "28,000 books": books(28_000),
    "a giant among pages": [*np.random.default_rng(0).lognormal(6, 1, 3000), 5_000_000],
}
uneven = st.lists(st.sampled_from([1, 300, 2500]) | st.integers(1, 900), min_size=1, max_size=12)


def numbered_tokens(folder, lengths, lanes, shard_tokens=10**9):
    """Ids count up through the corpus from 1, and skip one at each EOS. Returns the mixture and the documents."""
    ends = np.cumsum(np.add(lengths, 1))
    documents = [np.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)]
    write_shards(documents, folder, WIDE, shard_tokens)
    return Mixture.of(Corpus(folder, lanes)), documents


@pytest.mark.parametrize("name", LENGTHS)
def test_an_epoch_on_128_lanes_repeats_under_a_hundredth(name):
    corpus = simulated_corpus(LENGTHS[name], 128)
    (repeated,), (parts,) = follow(Mixture.of(corpus), 128, corpus.tokens // 128)
    assert repeated < 0.005
    assert parts < 2 * 128  # a lane may have passed into the second epoch


def test_enough_documents_are_never_split_and_very_many_keep_their_order():
    pages = np.random.default_rng(0).integers(100, 2000, 20_000)
    corpus = simulated_corpus(pages, 128)
    (repeated,), (parts,) = follow(Mixture.of(corpus), 128, 2 * corpus.tokens // 128)
    assert parts == 0 and repeated == pytest.approx(0.5, abs=0.001)
    assert isinstance(for_training(simulated_corpus(pages, 2), 2, 0), RoundRobinSampler)


def test_documents_as_long_as_a_lanes_share_stay_whole():
    assert follow(Mixture.of(simulated_corpus([70_000] * 16, 16)), 16, 3 * 70_000)[1] == [0]


@pytest.mark.parametrize("epochs", [0.3, 1, 2.5])
@pytest.mark.parametrize("lengths", [[10**7], books(60), [900], [9000], [5000, *range(2, 90)], list(range(2, 70))])
def test_the_calculated_repeats_are_the_true_ones(lengths, epochs):
    mixture = Mixture.of(simulated_corpus(lengths, 32))
    tokens = round(epochs * sum(lengths) / 32)
    assert repeats(mixture, 32, 5, tokens) == pytest.approx(follow(mixture, 32, tokens, seed=5)[0], abs=0.005)


def test_the_plan_tells_when_the_corpus_is_too_small_for_the_lanes():
    config = load_config("tiny", ["train.steps=1", "data.chunk=50"])
    plan = summary(config, assign_lanes(8, 8, 0, 1), 1, "cpu", mixed((simulated_corpus([400], 8), 1.0)))
    assert "1 epochs of 400 tokens, so 88% are repeats" in plan  # all eight read the same 50


@settings(max_examples=25)
@given(uneven, st.integers(1, 9), st.sampled_from([1000, 10**9]), st.integers(0, 9))
def test_an_epoch_assigns_each_token_once(tmp_path_factory, lengths, lanes, shard_tokens, seed):
    mixture, documents = numbered_tokens(tmp_path_factory.mktemp("shards"), lengths, lanes, shard_tokens)
    corpus = mixture.parts[0].corpus
    sampler = for_training(corpus, lanes, seed)
    entries = corpus.spans if isinstance(sampler, RoundRobinSampler) else sampler.count
    spans_an_entry = (
        1 if isinstance(sampler, RoundRobinSampler) else -(-corpus.tokens // (entries * corpus.span_tokens))
    )
    assigned = []
    for lane in range(lanes):
        for reader, excerpt, first, size, _ in Lane(mixture, lane, lanes, seed).advance(10**9):
            if lane + reader.span // spans_an_entry * lanes >= entries:
                break
            assigned += [*excerpt.document.tolist(), EOS][first : first + size]
    assert sorted(assigned) == [EOS] * len(lengths) + np.concatenate(documents).tolist()


@settings(max_examples=25)
@given(uneven, st.integers(2, 9), st.sampled_from([7, 64, 250]))
def test_a_part_begins_as_a_start_and_every_target_is_true(tmp_path_factory, lengths, lanes, chunk):
    mixture, documents = numbered_tokens(tmp_path_factory.mktemp("shards"), lengths, lanes, 3000)
    firsts = [document[0] for document in documents]
    lasts = [document[-1] for document in documents]
    whole = pack([Lane(mixture, 1, lanes, 0)], 1, 20 * chunk)
    (tokens,), (starts,), (targets,) = whole
    follows = np.where(np.isin(tokens, lasts), EOS, tokens + 1)
    in_text = tokens != EOS
    assert np.array_equal(targets[in_text], follows[in_text])
    assert starts[0] and starts[1:][~in_text[:-1] | (tokens[1:] != follows[:-1])].all()
    after_eos = tokens[1:][~in_text[:-1]]
    assert np.array_equal(targets[:-1][~in_text[:-1]], np.where(np.isin(after_eos, firsts), after_eos, MASKED))
    cursor = None
    for begin in range(0, 20 * chunk, chunk):
        lane = Lane(mixture, 1, lanes, 0, cursor)
        assert np.array_equal(pack([lane], 1, chunk), np.stack(whole)[..., begin : begin + chunk])
        cursor = lane.cursor


@settings(max_examples=60)
@given(uneven, st.integers(1, 9), st.sampled_from([2, 50, 400, 3000]) | st.integers(2, 3000))
def test_a_held_out_set_gives_all_that_is_asked_for_and_no_token_twice(tmp_path_factory, lengths, lanes, limit):
    mixture, _ = numbered_tokens(tmp_path_factory.mktemp("shards"), lengths, lanes, 2000)
    held_out = [Lane(mixture, lane, lanes, 0, held_out=True, limit=limit) for lane in range(lanes)]
    targets = Counter(pack(held_out, lanes, limit).targets.flatten().tolist())
    del targets[MASKED]
    wanted = min(sum(lengths) + len(lengths), lanes * limit)
    is_borderline = abs(sum(lengths) + len(lengths) - lanes * limit) < lanes
    assert wanted - lanes * is_borderline <= targets.total() <= wanted
    assert targets.pop(EOS, 0) <= len(lengths) and set(targets.values()) == {1}


@pytest.mark.parametrize(("limit", "runs"), [(None, [3000]), (5000, [3000]), (1100, [1000] * 3), (300, [300] * 8)])
def test_a_held_out_document_is_read_as_deep_as_the_limit_allows(tmp_path, limit, runs):
    mixture, _ = numbered_tokens(tmp_path, [2999], 8)
    held_out = [Lane(mixture, lane, 8, 0, held_out=True, limit=limit) for lane in range(8)]
    counts = (pack(held_out, 8, limit or 4000).targets != MASKED).sum(1)
    assert counts[counts > 0].tolist() == pytest.approx(runs, abs=1)


@pytest.fixture
def small_blocks(monkeypatch):
    for module in ("corpus", "long_documents"):
        monkeypatch.setattr(f"longcarry.data.shards.{module}.BLOCK", 4000)


def test_lanes_that_share_a_document_check_it_whole_once_and_then_each_block(tmp_path, small_blocks, cache):
    mixture, _ = numbered_tokens(tmp_path, [159_999], 16)

    def first_chunk(lane):
        return pack([Lane(mixture, lane, 16, 0)], 1, 500).tokens[0, 0]

    with mock.patch.object(long_documents, "read_range", side_effect=long_documents.read_range) as reads:
        with ThreadPoolExecutor(4) as threads:
            firsts = list(threads.map(first_chunk, range(16)))
        assert sorted(firsts) == list(range(1, 160_000, 10_000))
        assert reads.call_count == 160 + 16
    flip(tmp_path / "shard-000000.tar", 640 + 4 * 30_100)
    assert first_chunk(firsts.index(1)) == 1
    with pytest.raises(UserError, match=r"shard-000000\.tar is damaged"):
        first_chunk(firsts.index(30_001))
    shutil.rmtree(cache)
    with pytest.raises(UserError, match=r"shard-000000\.tar.* is damaged"):
        first_chunk(firsts.index(1))


def test_local_shards_are_read_without_a_cache_that_can_be_written(tmp_path, small_blocks, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LONGCARRY_CACHE", str(tmp_path / "file/cache"))
    mixture, _ = numbered_tokens(tmp_path / "shards", [9999], 2)
    assert sorted(pack([Lane(mixture, lane, 2, 0) for lane in range(2)], 2, 9).tokens[:, 0]) == [1, 5001]


def test_a_damaged_index_is_named_where_a_document_is_cut(tmp_path):
    mixture, _ = numbered_tokens(tmp_path, [5000, 7000], 4)
    flip(tmp_path / "shard-000000.index.npy", 128 + 2 * 8 + 1)
    for lane in range(4):
        with pytest.raises(UserError, match="is damaged"):
            pack([Lane(mixture, lane, 4, 0)], 1, 3000)


def test_a_long_text_is_tokenised_once_and_its_parts_meet_despite_the_estimate(tmp_path):
    text = "".join(f"{number} " for number in range(20_000))
    with mock.patch("longcarry.data.shards.external_index._TokenCounter._estimate", return_value=90_001):
        corpus = opened(text_tar(tmp_path / "a.tar", [text]), lanes=4, ids=False)
    parts = []
    with mock.patch.object(ExternalCorpus, "documents", autospec=True, side_effect=ExternalCorpus.documents) as reads:
        for lane in range(4):
            _, excerpt, first, size, _ = next(Lane(Mixture.of(corpus), lane, 4, 0).advance(10**9))
            parts.append((first, bytes(excerpt.document[first : first + size].tolist()).decode()))
    assert reads.call_count == 1
    assert "".join(part for _, part in sorted(parts)) == text


def test_a_long_window_is_split_into_parts(tmp_path):
    window = np.random.default_rng(0).integers(250, 257, 2000)
    corpus = opened(write_tar(tmp_path / "a.tar", [("0.npy", npy(window))]), lanes=4, windows=True)
    batch = pack([Lane(Mixture.of(corpus), lane, 4, 0) for lane in range(4)], 4, 500)
    rows = [batch.tokens.tolist().index(part) for part in window.reshape(4, 500).tolist()]
    assert batch.targets[rows].flatten().tolist() == [*window[1:], MASKED]
    assert batch.starts[rows].flatten().tolist() == [at % 500 == 0 or window[at - 1] == 256 for at in range(2000)]
