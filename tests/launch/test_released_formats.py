import tarfile

import pytest

from tests.launch.ranks import column, metrics, train
from tests.support import ROOT


@pytest.mark.parametrize("version", [1])
def test_released_shards_and_checkpoints_resume_with_the_losses_that_they_gave(tmp_path, version):
    with tarfile.open(ROOT / f"tests/fixtures/version-{version}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    names, shards = (
        ("loss", "grad_norm", "val_loss"),
        [f"data.{key}={tmp_path / key}" for key in ("train", "validation")],
    )
    then = metrics(tmp_path / "run")
    now = train(tmp_path / "config.yaml", tmp_path / "run", *shards, "train.zero=3")
    assert now[:3] == then[:3] and now[3] != then[3]  # it went on from step 3
    assert column(now, *names) == pytest.approx(column(then, *names), rel=1e-4)
