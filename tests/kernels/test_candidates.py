"""The trial of a candidate. tests/launch/test_device_choice.py has the choice among them."""

from itertools import count

import pytest
import torch

from longcarry.kernels import candidates, checks
from longcarry.kernels.backends import PORTABLE
from tests.support import DEVICE, shape


@pytest.fixture
def trial(monkeypatch):
    monkeypatch.setattr(candidates, "gpu_seconds", lambda passes: float(len(passes())))
    case = checks.full_size_case("mlp", shape(), torch.float32, DEVICE, 2, 2**16)
    return candidates.Trial(case, compiled=False)


def test_a_right_candidate_is_timed_with_all_its_gradients(trial):
    assert trial.outcome(PORTABLE.mlp) == 4


def test_an_error_in_one_place_is_found_though_it_drowns_in_the_whole(trial):
    def spoiled(*arguments):
        out = PORTABLE.mlp(*arguments)
        error = torch.zeros_like(out)
        error[1, 1000:1128] = 1e-3
        return out + error

    assert checks.fault(PORTABLE._replace(mlp=spoiled), trial.case) is None
    assert "is off by" in trial.outcome(spoiled)


def test_a_candidate_that_varies_or_fails_or_gives_nan_is_out(trial):
    calls = count()
    assert "called again" in trial.outcome(lambda *arguments: PORTABLE.mlp(*arguments) * (1 + 1e-6 * next(calls)))
    assert "off by inf" in trial.outcome(lambda *arguments: PORTABLE.mlp(*arguments) * torch.nan)
    assert "failed with ZeroDivisionError" in trial.outcome(lambda *arguments: 1 / 0)
