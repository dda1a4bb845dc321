from itertools import pairwise

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from longcarry.configs.load import load_config
from longcarry.launch.optim.schedule import Schedule, schedules_of


def schedule(recipe, *keys):
    return schedules_of(load_config(recipe, ["data.train=shards", *keys]))["memory"]


@pytest.mark.parametrize(
    ("shape", "rates"),
    [("cosine", [0.5, 1, 0.86820, 0.55, 0.23180, 0.1]), ("wsd", [0.5, 1, 1, 1, 0.55, 0.1])],
)
def test_shapes(shape, rates):
    plain = schedule(
        "tiny", f"optimizer={{lr: 1, warmup_steps: 2, schedule: {shape}, decay_share: 0.33}}", "train.steps=6"
    )
    assert [plain.rate(step) for step in range(1, 7)] == pytest.approx(rates, abs=1e-5)


def test_a_cool_down_falls_in_a_line_from_where_the_run_stands():
    trunk = schedule("qwen2-0.5b-dsrn")
    keys = "optimizer={schedule: wsd, decay_share: 0.1, final_lr_share: 0}"
    cooled = schedule("qwen2-0.5b-dsrn", keys).following(trunk, 18_000)
    assert trunk.rate(18_000) == pytest.approx(7.4e-5, rel=0.01)
    rates = [cooled.rate(step) / trunk.rate(18_000) for step in (18_001, 19_000, 20_000)]
    assert rates == pytest.approx([0.9995, 0.5, 0])


def test_an_extension_stays_at_the_last_rate_unless_another_is_asked_for():
    finished = schedule("tiny")

    def rates(*keys):
        extended = schedule("tiny", "train.steps=400", *keys).following(finished, 200)
        return [extended.rate(step) for step in (201, 210, 400)]

    assert rates() == pytest.approx([3e-4] * 3)
    assert rates("optimizer.warmup_steps=210") == pytest.approx([3e-4 + 2.7e-4, 3e-3, 3e-4])
    assert rates("optimizer.lr=1e-3", "optimizer.schedule=wsd") == pytest.approx([1e-3, 1e-3, 1e-4])


schedules = st.builds(
    Schedule,
    peak=st.just(1.0),
    frozen_steps=st.just(0),
    warmup_steps=st.sampled_from([0, 100, 700]),
    steps=st.integers(1000, 3000),
    shape=st.sampled_from(["cosine", "wsd"]),
    decay_share=st.sampled_from([0, 0.2, 1]),
    final_share=st.sampled_from([0, 0.1, 1]),
)


@given(schedules, schedules, st.integers(1, 3000))
def test_no_change_of_schedule_makes_the_rate_jump_or_rise_after_the_warm_up(before, asked, step):
    assume(step <= before.steps and step < asked.steps - 100 and not 0 < asked.warmup_steps - step < 100)
    now = asked.following(before, step)
    rates = [before.rate(step), *(now.rate(later) for later in range(step + 1, now.steps + 1))]
    assert max(abs(second - first) for first, second in pairwise(rates)) < 0.021
    after_warmup = rates[max(0, now.warmup_steps - step) :]
    assert all(second <= first + 1e-12 for first, second in pairwise(after_warmup))
    assert asked.following(now, step + 7) == now  # a restart changes nothing
