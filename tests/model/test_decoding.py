"""The state for decoding gives the logits that training's does."""

from itertools import islice, pairwise

import pytest
import torch

from longcarry.kernels.checks import relative_error
from longcarry.model.audit import logits_in_chunks
from longcarry.model.generation import PROMPT_CHUNK, Sampling, lay_out_for_decoding, stream
from longcarry.model.state import State
from tests.support import DEVICE, flat, lively, packed, shape, weight_gradients, zero_state

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def decoding_state(model, rows=1):
    return State.for_decoding(model.config, rows, model.norm.weight.dtype, DEVICE)


def decoded(model, tokens, starts, sizes):
    state = decoding_state(model, len(tokens))
    logits = []
    for chunk in zip(tokens.split(sizes, 1), starts.split(sizes, 1), strict=True):
        part, _, state, _ = model(*chunk, state)
        logits.append(part)
    return torch.cat(logits, 1)


@pytest.mark.parametrize(
    ("switches", "dtype"),
    [
        ({}, torch.float32),
        ({}, torch.bfloat16),
        ({"moda": None}, torch.float32),
        ({"moda": None, "dsrn": None, "sinks": 0}, torch.float32),
        ({"moda": None, "dsrn": None, "sinks": 5, "window": 1}, torch.float32),
        ({"moda": None, "dsrn": None, "sinks": 5, "window": 3}, torch.float32),
    ],
    ids=str,
)
@torch.no_grad()
def test_any_cuts_give_the_logits_of_one_pass(switches, dtype):
    model = lively(shape(**HEADS | switches), dtype=dtype)
    rows = [packed(lengths, seed) for seed, lengths in enumerate([[90], [5, 1, 30, 54]])]
    tokens, starts = (torch.cat(parts) for parts in zip(*rows, strict=True))
    whole = logits_in_chunks(model, tokens, starts)
    tolerance = 1e-5 if dtype == torch.float32 else 5e-2
    lay_out_for_decoding(model)
    for count, sizes in ((1, 1), (2, 1), (2, [3, 1, 1, 20, 1, 9, 2, 1, 52])):
        logits = decoded(model, tokens[:count], starts[:count], sizes)
        assert max(map(relative_error, logits.flatten(0, 1), whole.flatten(0, 1))) < tolerance


def test_gradients_cross_its_cuts():
    model = lively(shape(**HEADS))
    row = packed([25])
    both = logits_in_chunks(model, *row), decoded(model, *row, [9, 1, 1, 12, 1, 1])
    assert relative_error(*(flat(weight_gradients(model, logits)) for logits in both)) < 1e-5


def test_a_state_can_be_taken_up_again_after_another_has_gone_on_from_it():
    model = lively(shape())
    (tokens, starts) = packed([14])
    with torch.inference_mode():
        early = model(tokens[:, :12], starts[:, :12], decoding_state(model)).state
    with torch.no_grad():
        fork = model(tokens[:, 12:13], starts[:, 12:13], early).state
        first = model(tokens[:, 13:], starts[:, 13:], fork).state
        before = {name: x.clone() for name, x in first.tensors().items()}
        model((tokens[:, 13:] + 1) % 50, starts[:, 13:], fork)
    assert all(torch.equal(x, before[name]) for name, x in first.tensors().items())


@torch.no_grad()
def test_the_window_is_seldom_copied_and_memory_stays_bounded():
    model = lively(shape(window=100, dsrn=None, moda=None, num_hidden_layers=1))
    state = decoding_state(model)
    storages = []
    for token, start in zip(*(x.split(1, 1) for x in packed([400])), strict=True):
        state = model(token, start, state).state
        storages.append(state.layers[0].cache.keys.untyped_storage())
    assert sum(one.data_ptr() != following.data_ptr() for one, following in pairwise(storages)) <= 400 // 64
    assert storages[0].nbytes() < max(storage.nbytes() for storage in storages) <= (100 + 64) * 16 * 4


@pytest.mark.parametrize(("length", "state"), [(1, zero_state), (9, zero_state), (PROMPT_CHUNK + 9, decoding_state)])
def test_a_greedy_stream_is_what_one_pass_predicts(length, state):
    model = lively(shape())
    (prompt, _) = packed([length])
    new = torch.stack(list(islice(stream(model, prompt, state(model), Sampling()), 20)), 1)
    logits = logits_in_chunks(model, torch.cat([prompt, new], 1), packed([length + 20])[1])
    assert torch.equal(logits[:, length - 1 : -1].argmax(-1), new)


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(1.0), [0.1, 0.3, 0.2, 0.4]),
        (Sampling(0.5), [1 / 30, 9 / 30, 4 / 30, 16 / 30]),
        (Sampling(1.0, top_k=2), [0, 3 / 7, 0, 4 / 7]),
        (Sampling(1.0, top_p=0.75), [0, 3 / 9, 2 / 9, 4 / 9]),
        (Sampling(1.0, top_k=9, vocab_size=2), [1 / 4, 3 / 4, 0, 0]),
        (Sampling(vocab_size=3), [0, 1, 0, 0]),
    ],
)
def test_sampling(sampling, shares):
    logits = torch.tensor([0.1, 0.3, 0.2, 0.4]).log().expand(20_000, -1)
    counts = sampling.choose(logits, torch.Generator().manual_seed(0))[:, 0].bincount(minlength=4)
    assert (counts / 20_000).tolist() == pytest.approx(shares, abs=0.015)
    assert [count == 0 for count in counts] == [share == 0 for share in shares]
