"""What real ranks send each other in an update and in a save, and when."""

import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from longcarry.configs.load import load_config
from longcarry.data.loader.batches import Batch
from longcarry.data.loader.layout import layout_of
from longcarry.launch.optim.schedule import schedules_of
from longcarry.launch.plan.collectives import step_collectives
from longcarry.launch.plan.work import work_of
from tests.launch.ranks import column, on_ranks, train
from tests.launch.test_engine import random_rows, started, whole


@contextmanager
def all_to_alls():
    """Yields a list that gets the bytes which each brings to this rank."""
    received = []
    original = dist.all_to_all_single

    def counted(output, *arguments, **options):
        received.append(output.nbytes)
        return original(output, *arguments, **options)

    with mock.patch.object(dist, "all_to_all_single", counted):
        yield received


def steps_with_and_without_overlap(ranks, config):
    """For each: the buffers that each of two backward passes has sent by its end, and the step's gradient."""
    from deepspeed import comm

    engine = started(config, ranks)
    own = type(rows := random_rows(ranks.size, 16))(*(array[ranks.rank :][:1] for array in rows))
    results = []
    for sends_early in (False, True, ranks.is_first):
        with mock.patch.object(comm, "reduce_scatter_fn", wraps=comm.reduce_scatter_fn) as send, ExitStack() as stack:
            sent = []
            weight = engine.parameters["layers.0.mlp.down_proj.weight"]
            stack.enter_context(weight.register_hook(lambda _: sent.append(send.call_count)))  # noqa: B023
            if sends_early:
                engine.expect_passes(2)
            for _ in range(2):
                engine.backward(engine.forward(own, engine.zero_state()).loss)
            engine.end_passes()
            engine.step({"backbone": 0, "memory": 0})
        results.append((sent, send.call_count, whole(engine, "exp_avg")))
    return results


def test_the_last_backward_pass_sends_the_deeper_layers_on_its_way_and_that_changes_no_bit(config_file):
    options = ["train.precision=bf16", "model.num_hidden_layers=4", "optimizer.betas=[0, 0.9]"]
    late, early, mixed = on_ranks(3, steps_with_and_without_overlap, load_config(str(config_file), options))[0]
    assert late[0] == [0, 0]
    assert early[0][0] == 0 and early[0][1] >= 4
    assert late[1] == early[1] == mixed[1]
    for _, _, gradients in (early, mixed):
        assert all(torch.equal(gradients[name], late[2][name]) for name in gradients)


def an_update_and_a_save(ranks, config):
    from longcarry.launch.trainer import snapshot
    from longcarry.launch.trainer.lane_states import LaneStates
    from longcarry.launch.trainer.state import TrainState

    snapshot.ROUND_VALUES = 3000
    layout = layout_of(config, ranks.rank, ranks.size)
    engine = started(config, ranks, layout.rows)
    engine.backward(engine.forward(random_rows(layout.rows, 16), engine.zero_state()).loss)
    with all_to_alls() as in_update:
        engine.step({"backbone": 0.1, "memory": 0.1})
    train_state = TrainState(LaneStates(engine, 1), dict.fromkeys(range(5), (0,)))
    with all_to_alls() as in_save:
        files = snapshot.snapshot(engine, layout, train_state)
    expected = {
        (name, slot): engine.get(name, slot).clone()
        for name in engine.shapes
        for slot in ("weight", *engine.moments_of(name))
    }
    saved = {
        (file.split("/")[1].removesuffix(".safetensors"), slot): tensor
        for file, tensors in files.items()
        if not file.startswith("lanes")
        for slot, tensor in tensors.items()
    }
    return len(in_update), sum(in_save), saved, expected


@pytest.mark.parametrize(("zero", "precision", "most"), [(1, "bf16", 2), (2, "fp32", 4), (3, "bf16", 4)])
def test_muon_takes_few_collectives_and_a_rank_receives_only_what_it_writes(config_file, zero, precision, most):
    options = [f"train.zero={zero}", f"train.precision={precision}", "optimizer.name=muon", "model.vocab_size=257"]
    results = on_ranks(3, an_update_and_a_save, load_config(str(config_file), options))
    expected = results[0][3]
    in_all = sum(tensor.nbytes for tensor in expected.values())
    for collectives, received, saved, _ in results:
        assert collectives == most
        assert received == sum(tensor.nbytes for tensor in saved.values()) == pytest.approx(in_all / 3, rel=0.05)
        assert all(torch.equal(tensor, expected[key]) for key, tensor in saved.items())
    assert sorted(key for result in results for key in result[2]) == sorted(expected)


def collectives_of_a_step(ranks, config):
    """The bytes of each call, by kind."""
    from deepspeed import comm

    from longcarry.launch.trainer.lane_states import LaneStates
    from longcarry.launch.trainer.state import TrainState
    from longcarry.launch.trainer.step import take_step

    layout = layout_of(config, ranks.rank, ranks.size)
    engine = started(config, ranks)
    batch = Batch([[random_rows(1, 16) for _ in range(2)]], {})
    with (
        all_to_alls() as exchanged,
        mock.patch.object(comm, "reduce_scatter_fn", wraps=comm.reduce_scatter_fn) as reduce,
        mock.patch.object(comm, "all_gather_into_tensor", wraps=comm.all_gather_into_tensor) as gather,
    ):
        take_step(engine, layout, batch, schedules_of(config), TrainState(LaneStates(engine, 1)))
    return {
        ("all_to_all", "send"): exchanged,
        ("reduce_scatter",): [call.args[1].nbytes for call in reduce.call_args_list],
        ("all_gather",): [call.args[0].nbytes for call in gather.call_args_list],
    }


def test_the_calculated_collectives_are_those_of_real_ranks(config_file):
    options = ["data.lanes=1", "data.chunks_per_step=4", "train.carry=exact", "train.precision=bf16"]
    config = load_config(str(config_file), [*options, "optimizer.name=muon"])
    planned = step_collectives(work_of(config, 2))
    for kinds, sizes in on_ranks(2, collectives_of_a_step, config)[0].items():
        alike = [collective for collective in planned if collective.kind in kinds]
        assert len(sizes) == sum(collective.calls for collective in alike), kinds
        # On a CPU, Muon's results come back in fp32.
        expected = sum(one.calls * one.size * (1.5 if one.purpose == "Muon" else 1) for one in alike)
        assert sum(sizes) == pytest.approx(expected, rel=0.03)


def test_keeping_waiting_lanes_on_the_host_changes_no_bit(config_file, tmp_path):
    options = ["train.micro_batch=2", "train.precision=bf16", "train.steps=4"]
    plain = train(config_file, tmp_path / "plain", *options)
    train(config_file, tmp_path / "offloaded", *options, "train.offload_state=true")
    assert len(plain) == 4 and all(map(math.isfinite, column(plain, "loss")))
    records = {(run / "checkpoints/step-00000004/checkpoint.json").read_text() for run in tmp_path.iterdir()}
    assert len(records) == 1  # it holds every file's checksum
