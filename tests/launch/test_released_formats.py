import json
import re
import shutil
import tarfile
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save

from longcarry.configs.load import load_config
from longcarry.data.loader.layout import assign_lanes
from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from longcarry.launch.checkpoint.format import RECORD, _checksum, lane_file, read_checkpoint
from longcarry.launch.checkpoint.stream import stream_of
from longcarry.launch.cli import main
from longcarry.launch.corpora import open_corpora
from longcarry.launch.engine.engine import Engine
from longcarry.launch.trainer.snapshot import snapshot
from longcarry.launch.trainer.state import restore
from longcarry.model.block import Execution
from tests.launch.ranks import column, metrics, on_ranks, train, try_to_train
from tests.support import ROOT


@pytest.mark.parametrize("version", [1])
def test_released_shards_and_checkpoints_resume_with_the_losses_that_they_gave(tmp_path, version):
    with tarfile.open(ROOT / f"tests/fixtures/version-{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    names = ("loss", "grad_norm", "val_loss")
    shards = [f"data.{key}={tmp_path / key}" for key in ("train", "validation")]
    then = metrics(tmp_path / "run")
    now = train(tmp_path / "config.yaml", tmp_path / "run", *shards, "train.zero=3")
    assert now[:3] == then[:3] and now[3] != then[3]  # it went on from step 3
    assert column(now, *names) == pytest.approx(column(then, *names), rel=1e-4)


@pytest.fixture
def one_file(tmp_path):
    """The run of version 1, as it would have been saved on a corpus of one file: every lane at the same token."""
    with tarfile.open(ROOT / "tests/fixtures/version-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.rmtree(tmp_path / "train")
    manifest = write_shards([np.arange(4999) % 26 + ord("a")], tmp_path / "train", BYTES)
    checkpoint = tmp_path / "run/checkpoints/step-00000003"
    fields = json.loads((checkpoint / RECORD).read_text())
    del fields["own_crc32"]
    fields["stream"]["sources"]["main"]["fingerprint"] = manifest.fingerprint
    for file in map(lane_file, range(5)):
        content = save(load_file(checkpoint / file) | {"cursor": torch.tensor([[0, 0, 96, 96]])})
        (checkpoint / "new").write_bytes(content)
        (checkpoint / "new").replace(checkpoint / file)
        fields["crc32"][file] = zlib.crc32(content)
    (checkpoint / RECORD).write_text(json.dumps(fields | {"own_crc32": _checksum(fields)}))
    return checkpoint, [f"data.{key}={tmp_path / key}" for key in ("train", "validation")]


def changed_by_restoring(ranks, config, checkpoint):
    """The names of the tensors that differ, in a checkpoint saved straight after that one is restored."""
    layout = assign_lanes(5, 5, 0, 1)
    engine = Engine(config, Execution(), layout.rows, ranks, False)
    stream = stream_of(config, open_corpora(config, checkpoint)[0])
    files = snapshot(engine, layout, restore(engine, layout, stream, read_checkpoint(checkpoint)))
    saved = {file: load_file(checkpoint / file) for file in read_checkpoint(checkpoint).record.crc32}
    return {
        name for file in saved for name, tensor in saved[file].items() if not torch.equal(files[file][name], tensor)
    }


def test_a_migration_keeps_weights_moments_and_states(tmp_path, one_file):
    checkpoint, shards = one_file
    config = load_config(str(tmp_path / "config.yaml"), shards)
    assert on_ranks(1, changed_by_restoring, config, checkpoint) == [{"cursor"}]


def test_a_migrated_run_says_so_once_and_its_lanes_part_ways(tmp_path, one_file, capsys):
    _, shards = one_file
    job = try_to_train(tmp_path / "config.yaml", tmp_path / "run", *shards, ranks=2)
    assert not job.failed and job.output.count("migrating the data's order from version 1") == 1, job.output
    assert column(metrics(tmp_path / "run"), "data/tokens/main") == [160 * step for step in range(1, 7)]
    for step, places in ((3, [64] * 5), (5, [32, 1032, 2032, 3032, 4032])):
        main(["inspect", str(tmp_path / "run"), f"--step={step}"])
        assert sorted(map(int, re.findall(r"document 0, token (\d+)", capsys.readouterr().out))) == places
