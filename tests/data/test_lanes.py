import tracemalloc
import zlib
from collections import Counter
from itertools import islice
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcarry.configs.data import DataConfig
from longcarry.configs.errors import UserError
from longcarry.data.loader.batches import batches, pack
from longcarry.data.loader.lanes import MASKED, Lane
from longcarry.data.loader.layout import assign_lanes
from longcarry.data.loader.mixture import Mixture, Part
from longcarry.data.loader.replay import FirstVersionLane
from longcarry.data.loader.shuffle import permutation, shuffled
from longcarry.data.loader.source_reader import SourceCursor
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from tests.data.support import flip

EOS = 151_643
QWEN_SIZED = BYTES._replace(vocab_size=151_665, eos_id=EOS)

lengths = st.lists(st.sampled_from([1, 1, 2, 700]) | st.integers(1, 40), min_size=1, max_size=60)


@pytest.fixture(scope="module")
def corpus_of(tmp_path_factory):
    def make(lengths, lanes, shard_tokens=10**6):
        """Document n is the id 70,000 + n, repeated: past what 16 bits hold."""
        folder = tmp_path_factory.mktemp("shards")
        write_shards((np.full(size, 70_000 + n) for n, size in enumerate(lengths)), folder, QWEN_SIZED, shard_tokens)
        return Mixture.of(Corpus(folder, lanes))

    return make


@settings(max_examples=25)
@given(lengths, st.integers(1, 70), st.integers(1, 200))
def test_a_cut_or_a_resume_changes_no_token_start_or_target(corpus_of, lengths, chunk, count):
    corpus = corpus_of(lengths, 2, 100)
    whole = pack([Lane(corpus, 1, 2, 0)], 1, chunk * min(count, 600 // chunk))
    cursor = None
    parts = []
    for _ in range(min(count, 600 // chunk)):
        lane = Lane(corpus, 1, 2, 0, cursor)
        parts.append(pack([lane], 1, chunk))
        cursor = lane.cursor
    for joined, expected in zip(zip(*parts, strict=True), whole, strict=True):
        assert np.array_equal(np.concatenate(joined, 1), expected)
    (tokens,), (starts,), (targets,) = whole
    if max(lengths) == 700:  # which may be assigned in parts; see test_dealing.py
        return
    assert np.array_equal(targets[:-1], tokens[1:])
    assert np.array_equal(starts, [True, *(tokens[:-1] == EOS)])
    assert (targets >= 0).all()  # the EOS is also Qwen2's pad id, and is a target like any other


@settings(max_examples=25)
@given(lengths, st.integers(1, 9))
def test_held_out_lanes_make_each_token_a_target_once(corpus_of, lengths, lanes):
    corpus = corpus_of(lengths, lanes, 100)
    held_out = [Lane(corpus, lane, lanes, 0, held_out=True) for lane in range(lanes)]
    targets = Counter(pack(held_out, lanes, sum(lengths) + len(lengths) + 1).targets.flatten().tolist())
    del targets[MASKED]
    assert targets == {EOS: len(lengths)} | {70_000 + n: size for n, size in enumerate(lengths)}


@pytest.mark.parametrize(("ranks", "micro_batch"), [(2, 2), (3, 1), (7, 4), (11, 1)])
def test_a_lanes_chunks_are_the_same_on_any_layout(corpus_of, ranks, micro_batch):
    corpus = corpus_of([900, *range(1, 40)], 11, 500)
    data = DataConfig(train="-", lanes=11, chunk=9, chunks_per_step=2)

    def by_lane(ranks, micro_batch):
        seen = {}
        passes = set()
        for layout in (assign_lanes(data.lanes, micro_batch, rank, ranks) for rank in range(ranks)):
            passes.add((len(layout.groups), layout.rows))
            for batch in islice(batches(corpus, data, 0, layout, {}), 12):
                for lanes, chunks in zip(layout.groups, batch.groups, strict=True):
                    assert all((micro.targets[len(lanes) :] == MASKED).all() for micro in chunks)
                    for row, lane in enumerate(lanes):
                        seen.setdefault(lane, []).append(
                            ([m.tokens[row].tolist() for m in chunks], batch.cursors[lane])
                        )
        assert len(passes) == 1 and layout.rows <= micro_batch
        return seen

    assert len(corpus.parts[0].corpus.manifest.shards) == 3
    assert by_lane(ranks, micro_batch) == by_lane(1, 11)


@pytest.mark.parametrize(("ranks", "shards", "documents"), [(1024, 3, 4500), (8, 10_000, 10_000)])
def test_many_ranks_over_few_shards_and_few_over_many(corpus_of, ranks, shards, documents):
    lengths = [1 + n % 2 * (shards == 3) for n in range(documents)]
    mixture = corpus_of(lengths, ranks, (sum(lengths) + documents) // shards)
    corpus = mixture.parts[0].corpus
    data = DataConfig(train="-", lanes=ranks, chunk=6)
    assert len(corpus.manifest.shards) == shards

    def first_step(rank, ranks):
        return next(batches(mixture, data, 0, assign_lanes(data.lanes, data.lanes, rank, ranks), {})).groups[0][0]

    assert np.array_equal(np.concatenate([first_step(rank, ranks) for rank in range(ranks)], 1), first_step(0, 1))
    assigned = []
    for lane in range(ranks):
        for reader, excerpt, *_ in Lane(mixture, lane, ranks, 0, (SourceCursor(round_robin=1),)).advance(10**9):
            if lane + reader.span * ranks >= corpus.spans:
                break
            assigned.append((int(excerpt.document[0]) - 70_000, len(excerpt.document)))
    assert sorted(assigned) == list(enumerate(lengths))


@pytest.fixture(scope="module")
def mixture(corpus_of):
    """Of documents whose lengths differ tenfold from one source to the next."""
    random = np.random.default_rng(0)
    shares = {"long": 0.1, "middling": 0.3, "short": 0.6}
    sizes = {"long": random.integers(1, 200, 30), "middling": random.integers(1, 40, 900), "short": [3, 4, 5]}
    return Mixture(tuple(Part(name, corpus_of(sizes[name], 4).parts[0].corpus, shares[name]) for name in shares))


def test_shares_hold_in_tokens_and_each_source_has_its_own_epochs(mixture):
    for number in range(4):
        lane = Lane(mixture, number, 4, 0)
        seen = {reader: [] for reader in lane.readers}
        for reader, excerpt, first, count, _ in islice(lane.advance(10**9), 3000):
            seen[reader] += [*excerpt.document.tolist(), EOS][first : first + count]
        total = sum(map(len, seen.values()))
        for part, place, tokens in zip(mixture.parts, lane.cursor, seen.values(), strict=True):
            assert place.taken == len(tokens) and len(tokens) / total == pytest.approx(part.share, abs=0.02)
            alone = pack([Lane(Mixture.of(part.corpus), number, 4, 0)], 1, len(tokens))
            assert alone.tokens[0].tolist() == tokens


def test_over_a_thousand_documents_a_lane_shares_are_within_a_hundredth_of_their_weights(corpus_of):
    random = np.random.default_rng(0)
    shares = (0.2, 0.3, 0.5)
    corpora = [corpus_of(random.geometric(1 / mean, 400), 8).parts[0].corpus for mean in (120, 60, 30)]
    lanes = [Lane(Mixture(tuple(map(Part, "abc", corpora, shares))), lane, 8, 0) for lane in range(8)]

    def after_a_thousand_more():
        assert all(len(list(islice(lane.advance(10**9), 1000))) == 1000 for lane in lanes)
        return np.array([[place.taken for place in lane.cursor] for lane in lanes])

    first = after_a_thousand_more()
    second = after_a_thousand_more()
    assert first.sum(0) / first.sum() == pytest.approx(shares, abs=0.01)
    assert second.sum(0) / second.sum() == pytest.approx(shares, rel=0.01)


def test_a_mixture_resumes_at_any_cut(mixture):
    whole = pack([Lane(mixture, 1, 4, 0)], 1, 700)
    cursor = None
    for begin in range(0, 700, 7):
        lane = Lane(mixture, 1, 4, 0, cursor)
        part = pack([lane], 1, 7)
        assert np.array_equal(part, np.stack(whole)[..., begin : begin + 7])
        cursor = lane.cursor


def test_a_late_resume_reads_one_span(corpus_of):
    mixture = corpus_of([30] * 59, 2)
    with mock.patch.object(Corpus, "documents", autospec=True, side_effect=Corpus.documents) as reads:
        pack([Lane(mixture, 0, 2, 0, (SourceCursor(span=10**9, taken=10**13),))], 1, 1)
    assert reads.call_count == 1


def test_a_long_document_stays_in_its_shard_and_is_checked_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("longcarry.data.shards.corpus.BLOCK", 4000)
    monkeypatch.setattr("longcarry.data.shards.long_documents.BLOCK", 4000)
    document = np.arange(250_000) % 251
    write_shards([document], tmp_path, BYTES)
    mixture = Mixture.of(Corpus(tmp_path, 1))
    stream = np.tile([*document, 256], 2)
    lane = Lane(mixture, 0, 1, 0)
    tracemalloc.start()
    for begin in range(0, 300_000, 1500):
        assert np.array_equal(pack([lane], 1, 1500).targets[0], stream[begin + 1 : begin + 1501])
    peak = tracemalloc.get_traced_memory()[1]
    _ = tracemalloc.stop()
    assert peak < 200_000  # a fifth of the document
    flip(tmp_path / "shard-000000.tar", 900_000)
    for reader, tokens in ((Lane(mixture, 0, 1, 0), 1), (lane, 200_000)):  # before it begins, and in the middle
        with pytest.raises(UserError, match=r"shard-000000\.tar.* is damaged"):
            pack([reader], 1, tokens)


def test_each_seed_and_each_epoch_has_its_own_order(corpus_of):
    corpus = corpus_of([1] * 64, 1)
    first, second = pack([Lane(corpus, 0, 1, seed=0)], 1, 256).tokens[0, ::2].reshape(2, 64).tolist()
    other = pack([Lane(corpus, 0, 1, seed=1)], 1, 128).tokens[0, ::2].tolist()
    assert sorted(first) == sorted(second) == sorted(other)
    assert len({tuple(order) for order in (first, second, other, sorted(first))}) == 4


@pytest.mark.parametrize(("kind", "checksum"), [(FirstVersionLane, 4030735455), (Lane, 219201317)])
def test_the_order_that_saved_cursors_point_into_never_changes(corpus_of, kind, checksum):
    """Each checksum is of what that version of the rules gave when it was released."""
    corpora = [corpus_of(lengths, 3).parts[0].corpus for lengths in ([3000, 40, 700], range(1, 120))]
    mixture = Mixture(tuple(map(Part, "ab", corpora, (0.3, 0.7))))
    batch = pack([kind(mixture, lane, 3, 7) for lane in range(3)], 3, 9000)
    assert zlib.crc32(np.stack(batch).tobytes()) == checksum


def test_more_ranks_than_lanes_is_refused():
    with pytest.raises(UserError, match=r"at most 4 ranks, or 5 lanes or more"):
        assign_lanes(4, 1, 0, 5)


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(permutation(count, "key")) == list(range(count))
    assert permutation(count, "key") == [shuffled(index, count, "key") for index in range(count)]
