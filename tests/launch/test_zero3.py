"""ZeRO-3's copies of the weights are never stale and save the traffic that they should, and its reductions overlap."""

import math
from collections import Counter
from unittest import mock

import pytest
import torch

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config
from longcarry.model.block import Block, Execution
from longcarry.model.decoder import Decoder
from longcarry.model.state import State
from longcarry.model.weights import initial_weight, initialise
from tests.launch.plain import summed_loss
from tests.launch.ranks import column, on_ranks, train
from tests.launch.test_engine import random_rows, started
from tests.launch.test_layouts import CURVES, assert_as_one_plain_process, rewind

HPZ = "train.hpz=2"
KEEP = "train.keep_weights=true"
SMALL = ["model.num_hidden_layers=1", "model.moda=null"]  # each weight costs collectives at each start and save
RANKS = 4
PASSES = 3


def configured(config_file, *overrides):
    return load_config(str(config_file), ["train.zero=3", *SMALL, *overrides])


def test_copies_change_nothing_across_a_thaw_evaluations_samples_and_a_restart(config_file, tmp_path):
    options = ["train.zero=3", *SMALL, "train.micro_batch=1", "train.steps=4", "train.frozen_steps=2"]
    options += ["checkpoint.every=1", "checkpoint.keep=4", "eval.every=2", "eval.prompts=[a]", "eval.sample_tokens=2"]
    unbroken = train(config_file, tmp_path / "unbroken", *options, HPZ, ranks=RANKS)
    assert_as_one_plain_process(tmp_path / "unbroken", unbroken)

    run_dir = tmp_path / "unbroken"
    for step in (3, 2, 1):  # back into the frozen stage
        run_dir = rewind(run_dir, tmp_path / f"at-{step}")
    resumed = train(config_file, run_dir, *options, KEEP, ranks=RANKS)
    assert_as_one_plain_process(run_dir, resumed)
    assert column(resumed, *CURVES) == column(unbroken, *CURVES)


def losses(engine, micro):
    """The loss of a pass without gradients, and that of a plain model with the weights that a checkpoint would get."""
    model = initialise(Decoder(engine.config.model), 0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(engine.get(name, "weight"))
        expected, _ = summed_loss(model, micro, State.zeros(engine.config.model, 1))
        return engine.forward(micro, engine.zero_state()).loss.item(), expected.item()


def losses_after_each_change(ranks, configs):
    from longcarry.launch.engine.engine import Engine

    micro = random_rows(1, 16)
    pairs = []
    for config in configs:
        engine = Engine(config, Execution(), 1, ranks, frozen=True)
        for seed in (1, 2):
            for name, shape in engine.shapes.items():
                engine.put(name, "weight", initial_weight(config.model, seed, name, shape))
            for scale in (1, math.nan, 1):  # the second step is skipped
                engine.backward(engine.forward(micro, engine.zero_state()).loss * scale)
                pairs.append(losses(engine, micro))  # it fetches ahead, for a backward pass that never comes
                engine.step({"memory": 0.05})
                pairs.append(losses(engine, micro))
        engine.close()
    return pairs


def test_a_pass_sees_the_present_weights_after_a_load_an_update_and_a_skipped_step(config_file):
    configs = [configured(config_file, key) for key in (HPZ, KEEP)]
    for pairs in on_ranks(RANKS, losses_after_each_change, configs):
        actual, expected = zip(*pairs, strict=True)
        assert actual == pytest.approx(expected, rel=1e-6)
        assert len(set(expected)) == 6  # two loads, and two updates after each


def traffic_of_a_step(ranks, configs):
    """For each config: the values gathered by each group of ranks, in units of the model's size, and the results."""
    from deepspeed import comm

    outcomes = []
    for config in configs:
        engine = started(config, ranks)
        with mock.patch.object(comm, "allgather_fn", wraps=comm.allgather_fn) as gather:
            for _ in range(PASSES):
                loss = engine.forward(random_rows(1, 16), engine.zero_state()).loss
                engine.backward(loss)
            norm = engine.step(dict.fromkeys(engine.updates, 0.0))
        size = sum(weight.ds_numel_aligned for weight in engine.parameters.values())
        gathered = Counter()
        for call in gather.call_args_list:
            group = torch.distributed.get_process_group_ranks(call.kwargs["group"])
            gathered[tuple(group)] += call.args[0].numel()
        outcomes.append(({group: count / size for group, count in gathered.items()}, (loss.item(), norm)))
        engine.close()
    return outcomes


def test_with_copies_the_weights_cross_between_groups_once_a_step(config_file):
    options = ["train.precision=bf16", "data.validation=null"]  # an evaluation would make the copies before the step
    configs = [configured(config_file, *options, *keys) for keys in ([], [HPZ], [KEEP])]
    everyone = tuple(range(RANKS))
    for rank, outcomes in enumerate(on_ranks(RANKS, traffic_of_a_step, configs)):
        (plain, hpz, kept), results = zip(*outcomes, strict=True)
        print(plain, hpz, kept)
        pair = (0, 1) if rank < 2 else (2, 3)
        assert plain.keys() == {everyone} and plain[everyone] >= PASSES
        assert hpz == {everyone: 1, pair: pytest.approx(plain[everyone] - 1)}
        assert kept == {everyone: 1}
        assert len(set(results)) == 1


def order_in_a_backward_pass(ranks, config):
    """A letter for each event: a block's backward pass begins (b), a reduction starts (s), or is waited for (w)."""
    from deepspeed import comm

    engine = started(config, ranks)
    events = []
    reduce_scatter = comm.reduce_scatter_fn

    def start(*arguments, **options):
        events.append("s")
        work = reduce_scatter(*arguments, **options)
        return mock.Mock(wait=lambda: (events.append("w"), work.wait()))

    for block in engine.model.modules():
        if isinstance(block, Block):
            block.register_full_backward_pre_hook(lambda *_: events.append("b"))
    with mock.patch.object(comm, "reduce_scatter_fn", start):
        engine.backward(engine.forward(random_rows(1, 16), engine.zero_state()).loss)
    return "".join(events)


def test_a_reduction_travels_while_the_next_block_computes(config_file):
    # As in a real model, one layer is more than a bucket.
    config = configured(config_file, "model.intermediate_size=900", "model.num_hidden_layers=3", "model.dsrn=null")
    for events in on_ranks(2, order_in_a_backward_pass, config):
        assert events == "bs" + "bws" * 2 + "wsw"  # the last is the embedding's


@pytest.mark.parametrize("hpz", [3, 8])
def test_hpz_must_divide_the_ranks(config_file, hpz):
    from longcarry.launch.engine.settings import ranks_per_copy

    with pytest.raises(UserError, match=f"train.hpz={hpz} does not divide the number of ranks, which is 4"):
        ranks_per_copy(configured(config_file, f"train.hpz={hpz}"), RANKS)
