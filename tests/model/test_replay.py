"""Decoding from fixed tensors. A GPU replays it from a CUDA graph, and a CPU runs the same passes one by one."""

from itertools import islice
from unittest import mock

import pytest
import torch

from longcarry.kernels.checks import relative_error
from longcarry.model import replay
from longcarry.model.dsrn import DSRNInjector
from longcarry.model.generation import Sampling, stream
from longcarry.model.state import State
from tests.support import DEVICE, lively, packed, shape

ADDED = 20


@torch.inference_mode()
def logits_of(forward, model, length):
    prompt = torch.cat([packed([length], seed)[0] for seed in (0, 1)])
    seen = []

    def noting(*inputs, **options):
        output = forward(*inputs, **options)
        if output.logits is not None:
            seen.append(output.logits.clone())
        return output

    state = State.for_decoding(model.config, 2, device=DEVICE)
    list(islice(stream(noting, prompt, state, Sampling(temperature=1)), ADDED))
    return torch.cat(seen)


@pytest.mark.parametrize("length", [1, 5, 13])
@pytest.mark.parametrize("changes", [{}, {"sinks": 0}, {"window": 1000}, {"window": 1, "moda": None}], ids=str)
def test_replayed_tokens_get_the_logits_of_plain_passes(changes, length):
    model = lively(shape(**changes)).eval()
    replayed = replay.ReplayedDecoder(model, length + ADDED)
    assert relative_error(logits_of(replayed, model, length), logits_of(model, model, length)) < 1e-5
    assert replayed.step is not None


@pytest.mark.parametrize("fault", ["fails", "is wrong"])
def test_plain_passes_go_on_if_the_replay_fails_or_is_wrong(fault):
    model = lively(shape()).eval()
    replayed = replay.ReplayedDecoder(model, 5 + ADDED)
    wrong = mock.patch.object(replay, "one_query", lambda parts, *_: torch.zeros_like(parts[0].query))
    failing = mock.patch.object(replay.RingCache, "after", side_effect=RuntimeError)
    with failing if fault == "fails" else wrong:
        actual = logits_of(replayed, model, 5)
    assert replayed.step is None
    assert torch.equal(actual, logits_of(model, model, 5))


def test_a_memory_may_hand_on_one_part_of_its_state_as_another():
    model = lively(shape(dsrn={"stride": 2, "state_dim": 32})).eval()
    mix = DSRNInjector.mix

    def delayed(injector, x, starts, state):
        read, after, statistics = mix(injector, x, starts, state)
        return read, {"h": after["h"], "c": state["h"]}, statistics

    replayed = replay.ReplayedDecoder(model, 5 + ADDED)
    with mock.patch.object(DSRNInjector, "mix", delayed):
        assert relative_error(logits_of(replayed, model, 5), logits_of(model, model, 5)) < 1e-5
    assert replayed.step is not None
