"""The shares of a mixture, in the whole batch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcarry.data.loader.batches import pack
from longcarry.data.loader.lanes import Lane
from longcarry.data.loader.repeats import repeats, tokens_by_lane
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from longcarry.launch.checkpoint.stream import Stream
from tests.data.simulated import books, follow, mixed, simulated_corpus

LANES = 128
CHUNK = 8192


@pytest.fixture(scope="module")
def web():
    """Its documents are long too, so that these tests pass few."""
    return simulated_corpus(np.random.default_rng(0).lognormal(10, 0.3, 200_000), LANES)


def lanes_by_source(mixture, steps, cursors=None, chunk=CHUNK):
    """How many lanes' worth of tokens each step had from each source, and the last cursors."""
    lanes = [Lane(mixture, lane, LANES, 0, cursors and cursors[lane]) for lane in range(LANES)]
    tokens = np.zeros((steps, len(mixture.parts)))
    for step in range(steps):
        for lane in lanes:
            for reader, _, _, size, _ in lane.advance(chunk):
                tokens[step, lane.readers.index(reader)] += size
    return tokens / chunk, [lane.cursor for lane in lanes]


def stream(mixture):
    sources = {name: {"fingerprint": name, "share": share} for name, _, share in mixture.parts}
    return Stream(sources=sources, lanes=LANES, seed=0, dealing=2)


@pytest.mark.parametrize("share", [0.01, 0.3])
@pytest.mark.parametrize("lengths", [[50_000_000], books(500), books(28_000)], ids=len)
def test_every_step_has_the_shares_to_a_few_lanes(web, lengths, share):
    mixture = mixed((simulated_corpus(lengths, LANES), share), (web, 1 - share))
    in_books = lanes_by_source(mixture, 200)[0][:, 0]
    assert in_books[0] == pytest.approx(round(share * LANES), abs=0.5)
    assert in_books == pytest.approx(share * LANES, abs=3.5)
    assert in_books.mean() == pytest.approx(share * LANES, abs=0.2, rel=0.03)


def test_the_shares_go_on_holding_into_the_next_period(web):
    mixture = mixed((simulated_corpus(books(500), LANES), 0.1), (web, 0.9))
    in_books = lanes_by_source(mixture, 40, chunk=16 * CHUNK)[0][:, 0]
    assert in_books == pytest.approx(0.1 * LANES, abs=1.5)


@pytest.mark.parametrize(("share", "lanes"), [(0.05, 0), (0.1, 1), (0.3, 2), (0.9, 7)])
def test_few_lanes_round_a_share_and_the_plan_knows(share, lanes):
    mixture = mixed((simulated_corpus([10**8], 8), share), (simulated_corpus([900] * 9000, 8), 1 - share))
    first_steps = [next(Lane(mixture, lane, 8, 0).advance(100))[0].corpus for lane in range(8)]
    assert first_steps.count(mixture.parts[0].corpus) == lanes
    assert tokens_by_lane(mixture, 8, 100).sum(1).tolist() == [100 * lanes, 100 * (8 - lanes)]


def test_several_sources_of_long_documents_hold_theirs(web):
    shares = np.array([0.2, 0.1, 0.7])
    corpora = simulated_corpus([10**8], LANES), simulated_corpus(books(500), LANES), web
    lanes = lanes_by_source(mixed(*zip(corpora, shares, strict=True)), 100)[0]
    assert abs(lanes - shares * LANES).max() < 5
    assert lanes.mean(0) == pytest.approx(shares * LANES, abs=1)


@pytest.mark.parametrize(("before", "after"), [(0.6, 0.05), (0.02, 0.5)])
def test_new_shares_hold_from_a_branchs_first_step(web, before, after):
    corpus = simulated_corpus(np.random.default_rng(0).lognormal(15, 1, 20), LANES)
    trunk, branch = (mixed((corpus, share), (web, 1 - share)) for share in (before, after))
    cursors = [stream(trunk).convert_cursor(rows, stream(branch)) for rows in lanes_by_source(trunk, 30)[1]]
    assert lanes_by_source(branch, 60, cursors)[0][:, 0] == pytest.approx(after * LANES, abs=3.5)


@pytest.mark.parametrize("after", [0.05, 0.12])
def test_a_branch_goes_on_with_the_books_that_are_still_unread(after):
    """The trunk reads 0.4 epochs of them."""
    corpus = simulated_corpus(books(125), 32)
    web = simulated_corpus([30_000] * 50_000, 32)
    trunk, branch = (mixed((corpus, share), (web, 1 - share)) for share in (0.1, after))

    def branched(lane):
        return Lane(branch, lane.lane, 32, 0, stream(trunk).convert_cursor(lane.cursor, stream(branch)))

    assert follow(trunk, 32, 4 * corpus.tokens // 32, branch=branched)[0][0] < 0.04


@pytest.mark.parametrize("epochs", [0.5, 1, 1.4])
def test_a_source_has_no_repeats_within_its_epoch_and_the_calculated_ones_after(web, epochs):
    corpus = simulated_corpus(books(500), LANES)
    mixture = mixed((corpus, 0.3), (web, 0.7))
    tokens = int(epochs * corpus.tokens / 0.3 / LANES)
    true = follow(mixture, LANES, tokens)[0]
    assert repeats(mixture, LANES, 0, tokens) == pytest.approx(true, abs=0.01)
    assert epochs > 1 or max(true) < 0.01


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """Three sources, whose ids count up from 1, 2 and 3 million, and skip one between documents."""
    corpora = []
    for number, lengths in enumerate(([9000], [4000, 30, 2500], [5, 60, 11] * 20), 1):
        ends = number * 10**6 + np.cumsum(np.add(lengths, 1))
        documents = [np.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)]
        folder = tmp_path_factory.mktemp("source")
        write_shards(documents, folder, BYTES._replace(vocab_size=2**31))
        corpora.append(Corpus(folder, 4))
    return corpora


@settings(max_examples=20)
@given(st.permutations([0.5, 0.3, 0.2]), st.integers(0, 3), st.sampled_from([61, 256, 1000]))
def test_a_document_that_waits_loses_nothing_and_resumes_at_any_cut(counting, shares, number, chunk):
    mixture = mixed(*zip(counting, shares, strict=True))
    length = 6000 // chunk * chunk
    whole = pack([Lane(mixture, number, 4, 0)], 1, length)
    cursor = None
    for begin in range(0, length, chunk):
        lane = Lane(mixture, number, 4, 0, cursor)
        assert np.array_equal(pack([lane], 1, chunk), np.stack(whole)[..., begin : begin + chunk])
        cursor = lane.cursor
    (tokens,), (starts,), (targets,) = whole
    assert starts[1:][(np.diff(tokens) != 1) & (tokens[1:] != 256)].all()
    assert ((targets == tokens + 1) | (targets == 256))[tokens != 256].all()
    for source, corpus in enumerate(counting, 1):
        alone = pack([Lane(mixed((corpus, 1.0)), number, 4, 0)], 1, length).tokens[0]
        its_own = tokens[tokens // 10**6 == source]
        assert np.array_equal(its_own, alone[alone != 256][: len(its_own)])
