"""The check of a recording against plain passes. A CPU records nothing, so stand-ins make a graph's usual mistakes."""

from unittest import mock

from tests.launch.ranks import column, launch, metrics, train

KEYS = ["train.precision=bf16", "train.steps=3", "train.micro_batch=2", "data.ramp=[[2,1]]"]


def train_on_a_stand_in(mistake, arguments):
    from longcarry.launch.cli import main
    from longcarry.launch.trainer import cuda_graph
    from longcarry.launch.trainer.dry_step import filler
    from longcarry.launch.trainer.passes import take_passes

    class Recording:
        def __init__(self, engine, count):
            self.chunks = [filler(engine)] * count
            self.host_seconds = 0

        def replay(self, engine, chunks, state, targets):
            if mistake == "an ignored state":
                state = engine.zero_state()
            outcome = take_passes(engine, chunks, state, targets)
            if mistake == "a lost gradient":
                max(engine.local_gradients(), key=len).zero_()
            return outcome

    with mock.patch.multiple(cuda_graph, Recording=Recording, _can_replay=lambda engine: True):
        main(arguments)


def attempt(mistake, config_file, run_dir):
    return launch(1, train_on_a_stand_in, mistake, ["train", str(config_file), f"run_dir={run_dir}", *KEYS])


def test_checking_each_new_recording_changes_no_step(config_file, tmp_path):
    job = attempt(None, config_file, tmp_path / "replayed")
    assert not job.failed, job.output
    plain = train(config_file, tmp_path / "plain", *KEYS)
    assert column(metrics(tmp_path / "replayed"), "loss", "grad_norm") == column(plain, "loss", "grad_norm")


def test_a_wrong_recording_stops_the_run(config_file, tmp_path):
    for mistake in ("an ignored state", "a lost gradient"):
        job = attempt(mistake, config_file, tmp_path / mistake.replace(" ", "-"))
        assert job.failed and "train.cuda_graph=false" in job.output, job.output
