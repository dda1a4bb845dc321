"""Guarantees 1 to 3, in logits and in gradients. The fourth is in tests/launch/test_layouts.py."""

from functools import cache
from random import Random

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from longcarry.kernels.checks import relative_error
from longcarry.kernels.common.triton_state_passing import pass_states
from longcarry.kernels.linear_attention import fused as linear_attention
from longcarry.kernels.scan import fused as scan
from longcarry.model.audit import logits_in_chunks
from tests.support import (
    ON_GPU,
    SHAPE,
    TRITON_HALF,
    each_attention_and_precision,
    each_backend,
    flat,
    lively,
    packed,
    shape,
    weight_gradients,
    zero_state,
)

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}

documents = st.lists(st.sampled_from([1, 1, 2, 63, 64, 65]) | st.integers(1, 30), min_size=2, max_size=4)


@cache
def model_on(backend, dtype):
    narrow = {"hidden_size": 16, "num_attention_heads": 1} if backend == "triton" else {}  # for the interpreter's sake
    return lively(shape(num_hidden_layers=2, **narrow), backend, dtype)


def check(backend, dtype, holds):
    """The interpreter takes a second or more an example, so it gets few.

    Hypothesis begins with the simplest, two one-token documents. So every back end also gets a document that crosses
    both the kernels' tiles and the cuts.
    """
    examples = (3 if dtype == torch.float32 else 1) if backend == "triton" and not ON_GPU else 20
    test = example([9, 90], Random(0))(given(documents, st.randoms(use_true_random=True))(holds))
    settings(max_examples=5 if backend == "numba" else examples)(test)()


def assert_same(model, logits, other):
    tolerance = TOLERANCE[logits.dtype]
    assert max(map(relative_error, logits[0], other[0])) < tolerance  # token by token
    assert relative_error(*(flat(weight_gradients(model, x)) for x in (logits, other))) < 2 * tolerance


@each_attention_and_precision
def test_causal(backend, dtype):
    model = model_on(backend, dtype)

    def holds(lengths, random):
        tokens, starts = packed(lengths)
        past = random.randrange(1, sum(lengths))
        other_tokens = torch.cat([tokens[:, :past], (tokens[:, past:] + 1) % SHAPE["vocab_size"]], 1)
        other_starts = torch.cat([starts[:, :past], starts[:, past:].roll(1, 1)], 1)
        ours = logits_in_chunks(model, tokens, starts)
        other = logits_in_chunks(model, other_tokens, other_starts)
        assert not torch.equal(ours[:, past], other[:, past])
        assert_same(model, ours[:, :past], other[:, :past])

    check(backend, dtype, holds)


@each_attention_and_precision
def test_isolated(backend, dtype):
    model = model_on(backend, dtype)

    def holds(lengths, random):
        tokens, starts = packed(lengths, seed=random.randrange(1000))
        last = slice(-lengths[-1], None)
        behind = logits_in_chunks(model, tokens, starts, random.choice([64, sum(lengths[:-1]) + 1, 1000]))[:, last]
        assert_same(model, behind, logits_in_chunks(model, tokens[:, last], starts[:, last]))

    check(backend, dtype, holds)


@each_attention_and_precision
def test_cut_invariant(backend, dtype):
    model = model_on(backend, dtype)

    def holds(lengths, random):
        tokens, starts = packed(lengths)
        cuts = sorted({0, *(random.randrange(1, sum(lengths)) for _ in range(3)), sum(lengths)})
        sizes = torch.tensor(cuts).diff().tolist()
        assert_same(model, logits_in_chunks(model, tokens, starts, sizes), logits_in_chunks(model, tokens, starts))

    check(backend, dtype, holds)


@pytest.mark.parametrize("module", [scan, linear_attention], ids=["scan", "linear attention"])
def test_half_precision_triton_gets_examples_that_show_a_lost_carry(module, monkeypatch):
    def forgetful(kept, added, first, *rest, **options):
        pass_states(kept, added, torch.zeros_like(first), *rest, **options)

    monkeypatch.setattr(module, "pass_states", forgetful)
    with pytest.raises(AssertionError):
        test_cut_invariant("triton", TRITON_HALF)


@each_backend
@pytest.mark.parametrize("chunk", [1, 2, 63, 64, 65])
def test_cuts_beside_an_eos(backend, chunk):
    """An EOS is the token before a start. Here one is first in a chunk, one is last, and two follow each other."""
    model = model_on(backend, torch.float32)
    lengths = [1, 1, 11] if chunk < 3 else [1, chunk - 1, 1, 1, chunk + 3]
    tokens, starts = packed(lengths)
    alone = [
        logits_in_chunks(model, *each) for each in zip(tokens.split(lengths, 1), starts.split(lengths, 1), strict=True)
    ]
    assert_same(model, logits_in_chunks(model, tokens, starts, chunk), torch.cat(alone, 1))


@each_backend
def test_rows_do_not_see_each_other(backend):
    model = model_on(backend, torch.float32)
    rows = [packed([20, 10], seed=1), packed([3, 27], seed=2)]
    together = logits_in_chunks(model, *map(torch.cat, zip(*rows, strict=True)), 15)
    assert relative_error(together, torch.cat([logits_in_chunks(model, *row) for row in rows])) < 1e-5


@each_backend
def test_a_start_selects_zero_and_so_clears_a_state_of_nans(backend):
    model = model_on(backend, torch.float32)
    tokens, starts = packed([20])
    poisoned = zero_state(model).map(lambda x: x + (torch.nan if x.is_floating_point() else 100))
    after = model(tokens, starts, poisoned)
    expected = model(tokens, starts, zero_state(model))
    assert torch.equal(after.logits, expected.logits)
    assert torch.equal(flat(after.state.tensors()), flat(expected.state.tensors()))
    assert flat(weight_gradients(model, after.logits)).isfinite().all()


def test_attention_is_the_same_a_billion_tokens_into_a_document():
    """No distance grows with the document, and the angles keep their precision."""
    model = lively(shape(dsrn=None, moda=None))
    tokens, starts = packed([80])
    state = model(tokens[:, :20], starts[:, :20], zero_state(model)).state
    near, far = (model(tokens[:, 20:], starts[:, 20:], state._replace(position=state.position + n)) for n in (0, 10**9))
    reach = SHAPE["num_hidden_layers"] * SHAPE["window"]
    assert relative_error(far.logits[:, reach:], near.logits[:, reach:]) < 1e-5
