from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcarry.configs.data import DataConfig
from longcarry.configs.errors import UserError
from longcarry.data.batches import batches, pack
from longcarry.data.corpus import Corpus
from longcarry.data.lanes import MASKED, Lane
from longcarry.data.layout import deal
from longcarry.data.mixture import Mixture
from longcarry.data.shuffle import shuffled
from longcarry.data.tokenizer import BYTES
from longcarry.data.writer import write_shards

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


def first_epoch(lane, lanes, spans):
    """(number, length) of each document that the lane is dealt before it passes into the second epoch."""
    documents = []
    while True:
        token = pack([lane], 1, 1).tokens.item()
        if not documents or documents[-1][-1] == EOS:
            if lane.lane + lane.cursor[0].span * lanes >= spans:
                return [(document[0] - 70_000, len(document) - 1) for document in documents]
            documents.append([])
        documents[-1].append(token)


@settings(max_examples=25)
@given(lengths, st.integers(1, 9), st.sampled_from([30, 10**6]), st.integers(0, 9))
def test_an_epoch_deals_each_document_once(corpus_of, lengths, lanes, shard_tokens, seed):
    corpus = corpus_of(lengths, lanes, shard_tokens)
    spans = corpus.parts[0].corpus.spans
    dealt = [
        document for lane in range(lanes) for document in first_epoch(Lane(corpus, lane, lanes, seed), lanes, spans)
    ]
    assert sorted(dealt) == list(enumerate(lengths))


@settings(max_examples=25)
@given(lengths, st.integers(1, 70), st.integers(1, 200))
def test_a_cut_or_a_resume_changes_no_token_start_or_target(corpus_of, lengths, chunk, count):
    corpus = corpus_of(lengths, 2, 100)
    whole, cursor, parts = pack([Lane(corpus, 1, 2, 0)], 1, chunk * min(count, 600 // chunk)), None, []
    for _ in range(min(count, 600 // chunk)):
        lane = Lane(corpus, 1, 2, 0, cursor)
        parts.append(pack([lane], 1, chunk))
        cursor = lane.cursor
    for joined, expected in zip(zip(*parts, strict=True), whole, strict=True):
        assert np.array_equal(np.concatenate(joined, 1), expected)
    (tokens,), (starts,), (targets,) = whole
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
    corpus, data = corpus_of([900, *range(1, 40)], 11, 500), DataConfig(train="-", lanes=11, chunk=9, chunks_per_step=2)

    def by_lane(ranks, micro_batch):
        seen, passes = {}, set()
        for layout in (deal(data.lanes, micro_batch, rank, ranks) for rank in range(ranks)):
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


def test_each_seed_and_each_epoch_has_its_own_order(corpus_of):
    corpus = corpus_of([1] * 64, 1)
    first, second = pack([Lane(corpus, 0, 1, seed=0)], 1, 256).tokens[0, ::2].reshape(2, 64).tolist()
    other = pack([Lane(corpus, 0, 1, seed=1)], 1, 128).tokens[0, ::2].tolist()
    assert sorted(first) == sorted(second) == sorted(other)
    assert len({tuple(order) for order in (first, second, other, sorted(first))}) == 4


def test_more_ranks_than_lanes_is_refused():
    with pytest.raises(UserError, match=r"at most 4 ranks, or data\.lanes=5 or more"):
        deal(4, 1, 0, 5)


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, "key") for index in range(count)) == list(range(count))
