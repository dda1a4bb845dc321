"""The calculated times and traffic, and the choice of a layout."""

import json

import pytest

from longcarry.configs.load import load_config
from longcarry.launch.engine.settings import MAX_BUCKET
from longcarry.launch.plan.choice import choose_layout
from longcarry.launch.plan.cluster import GB, GIB, Cluster
from longcarry.launch.plan.collectives import step_collectives
from longcarry.launch.plan.compute import attended_keys, pass_time, passes_seconds
from longcarry.launch.plan.forecast import forecast
from longcarry.launch.plan.memory import peak_memory
from longcarry.launch.plan.rates import DOCUMENT
from longcarry.launch.plan.timing import step_time, traffic_seconds
from longcarry.launch.plan.update import update_seconds
from longcarry.launch.plan.work import work_of
from tests.cuda.sources import source_for
from tests.support import ROOT

DSRN = "qwen2-0.5b-dsrn"
MODA = "qwen2-0.5b-dsrn-moda"
LARGE = "qwen2-7b-dsrn"


def config_of(recipe, keys=""):
    return load_config(recipe, keys.split(), needs_data=False)


def work(recipe, ranks, keys=""):
    return work_of(config_of(recipe, keys), ranks)


def collectives(its_work, purpose):
    return [one for one in step_collectives(its_work) if one.purpose == purpose]


@pytest.mark.parametrize(
    ("case", "recipe", "keys", "ranks"),
    [
        ("dsrn", DSRN, [], 1),
        ("dsrn-fp8", DSRN, ["train.fp8=true"], 1),
        ("moda", MODA, [], 1),
        ("moda-fp8", MODA, ["train.fp8=true"], 1),
        ("long", "qwen2-0.5b-dsrn-long", [], 1),
        ("7b", LARGE, ["train.zero=3"], 8),
        ("wyrm", "wyrm", [], 1),
        ("staged-frozen", "qwen2-0.5b-staged", [], 1),
        ("staged-thawed", "qwen2-0.5b-staged", [], 1),
    ],
)
def test_a_pass_and_an_update_agree_with_the_prices_of_the_real_kernels(case, recipe, keys, ranks, tmp_path):
    price = json.loads((ROOT / "tests/cuda/prices.json").read_text())["calculated ms"][case]
    config = load_config(recipe, [*keys, *source_for(recipe, tmp_path / "source")], needs_data=False)
    step = work_of(config, ranks)._replace(frozen=case.endswith("frozen"))
    assert 1000 * passes_seconds(step, pass_time(step, DOCUMENT)) / step.passes == pytest.approx(price["pass"], 0.05)
    assert 1000 * update_seconds(step) == pytest.approx(price["update"], 0.1)


@pytest.mark.parametrize("document", [1, 40, 64, 1000])
def test_the_attended_keys_are_the_mean_over_a_document(document):
    by_query = [min(position + 1, 64) for position in range(document)]
    assert attended_keys(work("tiny", 1), document) == pytest.approx(sum(by_query) / document)


@pytest.mark.parametrize(
    ("kind", "ranks", "speed"),
    [("all_gather", 8, 350), ("all_gather", 64, 80), ("all_to_all", 8, 350), ("all_to_all", 16, 10), ("send", 6, 10)],
)
def test_a_collective_takes_the_links_that_its_ranks_span(kind, ranks, speed):
    sent = 1 if kind == "send" else (ranks - 1) / ranks
    assert Cluster(between=10 * GB).seconds(kind, 1000 * GB, ranks, 192) == pytest.approx(1000 * sent / speed, 1e-3)


# A rank has four passes. Gradients take 4 bytes and weights 2, and an all-reduce counts twice.
@pytest.mark.parametrize(
    ("keys", "bytes_by_value"),
    [
        ("train.zero=1", 4 + 2),
        ("train.zero=1 train.precision=fp32", 8 + 4),
        ("train.zero=2", 4 * 8 + 2),
        ("train.zero=3", 4 * 4 + 8 * 2),
        ("train.zero=3 train.hpz=8", 4 * 4 + 2 + 7 * 2 * (7 / 8) / (127 / 128)),
        ("train.zero=3 train.keep_weights=true", 4 * 4 + 2),
    ],
)
def test_the_bytes_that_each_layout_sends(keys, bytes_by_value):
    step = work(LARGE, 128, f"data.chunks_per_step=2 {keys}")
    sent = sum(one.sent for one in step_collectives(step))
    assert sent == pytest.approx(step.values * bytes_by_value * 127 / 128, 1e-6)


def test_under_zero_1_only_the_earlier_buckets_are_hidden_and_only_if_the_host_keeps_ahead():
    step = work(DSRN, 16)
    exposed = sum(one.size for one in collectives(step, "gradients") if not one.hidden)
    assert 4 * step.table_values < exposed < 4 * step.values / 3
    assert not any(one.hidden for one in step_collectives(work(DSRN, 128)))


def test_traffic_is_hidden_only_while_the_backward_pass_lasts():
    step = work(DSRN, 32)
    fast = traffic_seconds(step, Cluster())
    assert step_time(step, Cluster(), DOCUMENT).exposed_traffic == pytest.approx(fast[None])
    slow = Cluster(ring=GB)
    hidden = sum(traffic_seconds(step, slow).values()) - step_time(step, slow, DOCUMENT).exposed_traffic
    assert hidden == pytest.approx(7 / 8 * pass_time(step, DOCUMENT).backward)


def test_with_more_ranks_than_matrices_muon_waits_for_the_largest():
    (exchange,) = collectives(work(DSRN, 256), "Muon")
    assert (exchange.calls, exchange.size) == (2, 2 * 896 * 4864)


# A ring of 4 has one lane. `times` is how often a layer sends in a step, and each time it sends `hops` windows.
@pytest.mark.parametrize(
    ("keys", "times", "hops"),
    [
        ("data.chunks_per_step=4", 1, 1),
        ("data.chunks_per_step=4 train.activation_checkpointing=true", 2, 1),
        ("data.chunks_per_step=4 train.carry=exact", 2, 1),
        ("data.chunks_per_step=12 train.carry=exact", 3 * 2 + 2, 1),
        ("data.chunk=4096", 2, 2),
        ("data.chunk=256", 2, 4),
    ],
)
def test_the_windows_that_a_ring_sends(keys, times, hops):
    in_the_ring = collectives(work(DSRN, 4, f"data.lanes=1 {keys}"), "context")
    (windows,) = [one for one in in_the_ring if one.kind == "send"]
    assert (windows.calls, windows.size) == (24 * times * hops, 2048 * 2 * 2 * 64 * 2)


def test_the_hours_follow_the_ramp_and_the_frozen_steps():
    def hours(keys):
        return forecast(work(DSRN, 1, f"train.steps=100 data.chunks_per_step=2 {keys}"), Cluster(), DOCUMENT).hours

    assert hours("data.ramp=[[50,1]]") == pytest.approx(0.75 * hours(""), 0.01)
    assert hours("train.frozen_steps=50") == pytest.approx((hours("train.frozen_steps=500") + hours("")) / 2)
    assert hours("train.frozen_steps=50") < hours("")


@pytest.mark.parametrize(
    ("keys", "ranks", "gib", "expected"),
    [
        ("", 256, 78, (1, None, None, False)),
        ("", 8, 78, (1, None, None, True)),
        ("", 64, 38, (3, 1, True, False)),
        ("", 64, 20, (3, 8, False, False)),
        ("train.memory_gib=20", 64, 78, (3, 8, False, False)),
        ("", 64, 1, (3, 1, False, True)),  # nothing fits
        ("train.offload_state=false", 8, 78, (3, 1, True, False)),
        ("train.zero=2", 64, 78, (2, None, None, False)),
        ("train.zero=3 train.hpz=4 train.keep_weights=false", 64, 78, (3, 4, False, False)),
        ("train.hpz=4 train.keep_weights=true", 256, 78, (1, 4, True, False)),
    ],
)
def test_the_choice_of_a_layout(keys, ranks, gib, expected):
    given = config_of(LARGE, keys)
    chosen = choose_layout(given, ranks, 8, gib * GIB)
    train = chosen.train
    assert (train.zero, train.hpz, train.keep_weights, train.offload_state) == expected
    assert chosen.model_copy(update={"train": given.train}) == given
    assert choose_layout(chosen, ranks, 8, 78 * GIB) == chosen
    assert gib == 1 or sum(peak_memory(work_of(chosen, ranks)).values()) <= 0.85 * gib * GIB


def test_without_recomputation_zero_3_holds_all_the_gathered_weights():
    def activations(keys):
        return peak_memory(work(LARGE, 64, f"train.activation_checkpointing=false {keys}"))["activations"]

    weights_and_a_bucket = 2 * work(LARGE, 64).values + 4 * MAX_BUCKET
    assert activations("train.zero=3") - activations("train.zero=1") == pytest.approx(weights_and_a_bucket)
