"""Real ranks that upload to moto's S3 server on loopback, or to a file:// URL."""

import logging
import os
import shutil
import threading
from unittest import mock

import pytest
import torch
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config
from longcarry.launch.checkpoint import remote, urls
from longcarry.launch.checkpoint.format import RECORD, by_step, read_checkpoint
from longcarry.launch.cli import main
from longcarry.launch.run.mirror import Mirror
from longcarry.launch.saved import open_model
from tests.data.support import contents, flip
from tests.launch.ranks import HANG_SECONDS, Running, column, metrics, train, try_to_train, wait_until

pytestmark = pytest.mark.xdist_group("checkpoint-url")

SMALL = ("model.num_hidden_layers=1", "model.moda=null", "data.validation=null")  # few files to upload
PRUNING = (*SMALL, "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.milestones=2")


class Store:
    """`fault` sees each request's method and path first. It can hold the request up, or return a status for it."""

    def __init__(self, application):
        self.application = application
        self.fault = lambda method, path: None

    def __call__(self, environ, start_response):
        if status := self.fault(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            return Response(status=status)(environ, start_response)
        return self.application(environ, start_response)


@pytest.fixture
def s3():
    """With dummy credentials and the metadata service turned off, so that no client looks beyond this server."""
    import boto3
    from moto.moto_server.werkzeug_app import create_backend_app
    from s3fs import S3FileSystem

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store(create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, store, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    store.environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    with _only(store.environment):
        boto3.Session().client("s3").create_bucket(Bucket="runs")
        yield store
    server.shutdown()
    S3FileSystem.clear_instance_cache()


def _only(settings):
    kept = {key: value for key, value in os.environ.items() if "AWS_" not in key and "proxy" not in key.lower()}
    return mock.patch.dict(os.environ, kept | settings, clear=True)


def _train(arguments, environment, hold):
    """With `hold`, step 4 waits until that file exists."""
    from longcarry.launch.run import uploader
    from longcarry.launch.trainer import loop

    def take_step(*given, itself=loop.take_step):
        values = itself(*given)
        if hold and any(getattr(one, "step", None) == 4 for one in given):
            wait_until(hold.exists, HANG_SECONDS, "the test")
        return values

    with (
        _only(environment),
        mock.patch.object(loop, "take_step", take_step),
        mock.patch.object(uploader, "SECONDS_BETWEEN_ATTEMPTS", 0.01),
    ):
        main(["train", *map(str, arguments)])


def start(s3, *arguments, ranks=1, hold=None):
    return Running(ranks, _train, arguments, s3.environment, hold)


@pytest.fixture(scope="module")
def original(config_file, tmp_path_factory):
    """A finished run in `main`, and its copy in `copy`."""
    folder = tmp_path_factory.mktemp("original")
    train(config_file, folder / "main", *PRUNING, f"checkpoint.url=file://{folder}/copy")
    return folder


@pytest.fixture
def lost(original, tmp_path):
    """The URL of a run whose folder is gone."""
    copy = shutil.copytree(original / "copy", tmp_path / "copy")
    history = copy / "history.jsonl"
    history.write_text(history.read_text().replace(str(original), str(tmp_path)))
    return f"file://{copy}"


def losses(run_dir):
    return column(metrics(run_dir), "loss")


def test_a_run_that_is_killed_in_an_upload_and_loses_its_folder_goes_on(s3, config_file, verdict, tmp_path):
    run_dir = tmp_path / "main"
    url = "s3://runs/killed"
    keys = (*SMALL, f"checkpoint.url={url}")
    killed = threading.Event()

    def hold_one_file(method, path):
        if method == "PUT" and path.endswith("step-00000006/lanes/000003.safetensors"):
            killed.wait(HANG_SECONDS)
            return 403

    s3.fault = hold_one_file
    job = start(s3, config_file, f"run_dir={run_dir}", *keys, ranks=2, hold=tmp_path / "go")
    wait_until(lambda: job.is_over() or remote.complete_by_step(url), HANG_SECONDS, "step 3 at the URL")
    (tmp_path / "go").touch()
    step_6 = remote.url_of(url, 6)
    wait_until(lambda: job.is_over() or len(urls.sizes(step_6)) > 20, HANG_SECONDS, "the other rank's files")
    job.ranks[1].kill()
    assert job.end().statuses[1] == -9
    killed.set()
    s3.fault = lambda method, path: None
    assert list(remote.complete_by_step(url)) == [3]

    uninterrupted = losses(run_dir)
    last = contents(run_dir / "checkpoints/step-00000006")
    shutil.rmtree(run_dir)
    before = urls.sizes(url)
    assert verdict(run_dir, *keys).startswith(f"resuming from {remote.url_of(url, 3)}")
    assert not run_dir.exists() and urls.sizes(url) == before

    resumed = start(s3, config_file, f"run_dir={run_dir}", *keys, ranks=2).end()
    assert not resumed.failed, resumed.output
    assert losses(run_dir) == uninterrupted and len(uninterrupted) == 6
    assert {file: urls.read(f"{step_6}/{file}") for file in urls.sizes(step_6)} == last
    assert urls.read(f"{url}/history.jsonl").count(b"\n") == 2


def test_an_outage_stops_no_training_and_the_same_command_uploads_the_rest(s3, config_file, tmp_path):
    arguments = (config_file, f"run_dir={tmp_path}/main", *SMALL)
    refused = start(s3, *arguments, "checkpoint.url=s3://mistyped/run").end()
    assert refused.failed and "checkpoint.url: cannot write s3://mistyped/run" in refused.output
    assert not (tmp_path / "main/history.jsonl").exists()

    arguments += ("checkpoint.url=s3://runs/outage",)
    s3.fault = lambda method, path: 403 if "/weights/" in path else None
    job = start(s3, *arguments).end()
    assert job.failed and "the upload failed" in job.output and "the same command uploads the rest" in job.output
    assert remote.complete_by_step("s3://runs/outage") == {}

    s3.fault = lambda method, path: 403
    (tmp_path / "main/STOP").touch()
    job = start(s3, *arguments, "train.steps=8").end()
    assert not job.failed and "The next job uploads the rest" in job.output, job.output
    assert max(by_step(tmp_path / "main/checkpoints")) == 7

    s3.fault = lambda method, path: None
    job = start(s3, *arguments, "train.steps=7").end()
    assert not job.failed and "nothing to do" in job.output, job.output
    contents_by_step = remote.contents_by_step("s3://runs/outage")
    assert list(contents_by_step) == [6, 7] and {RECORD, "KEEP"} <= contents_by_step[6]


def test_the_url_has_the_newest_checkpoint_the_milestones_and_the_runs_files(original):
    assert list(by_step(original / "copy/checkpoints")) == [2, 4, 6]
    for name in ("history.jsonl", "config.yaml", "metrics.jsonl"):
        assert (original / "copy" / name).read_bytes() == (original / "main" / name).read_bytes()


def test_pruning_spares_what_is_kept_and_waits_for_sound_weights(original, tmp_path):
    run_dir = shutil.copytree(original / "main", tmp_path / "main")
    folder = shutil.copytree(original / "copy", tmp_path / "copy") / "checkpoints"
    record = read_checkpoint(folder / "step-00000006").record.model_copy(update={"milestone": False})
    for step in (1, 3, 5):
        shutil.copytree(folder / "step-00000006", folder / f"step-0000000{step}")
        (folder / f"step-0000000{step}" / RECORD).write_bytes(record.to_bytes())
    (folder / "step-00000001/KEEP").touch()
    (folder / "step-00000009/weights").mkdir(parents=True)
    config = load_config(str(run_dir), ["checkpoint.milestones=null"])
    mirror = Mirror(f"file://{folder.parent}", config, upload_files=pytest.fail)
    assert mirror.update(sound_step=5) and list(by_step(folder)) == [1, 2, 4, 5, 6]
    assert mirror.update(sound_step=6) and list(by_step(folder)) == [1, 2, 4, 6]

    history = folder.parent / "history.jsonl"
    history.write_bytes(2 * history.read_bytes())  # another job has taken the run over
    (folder / "step-00000001/KEEP").unlink()
    with pytest.raises(UserError, match="went on in another folder"):
        mirror.update(sound_step=6)
    assert list(by_step(folder)) == [1, 2, 4, 6]


def test_a_damaged_download_is_passed_over_and_replaced(config_file, original, lost, tmp_path):
    flip(tmp_path / "copy/checkpoints/step-00000006/lanes/000001.safetensors", 200)
    job = try_to_train(config_file, tmp_path / "main", *PRUNING, f"checkpoint.url={lost}")
    assert not job.failed and f"passing over step-00000006: {lost}" in job.output, job.output
    assert losses(tmp_path / "main") == losses(original / "main")
    last = "copy/checkpoints/step-00000006"
    assert contents(tmp_path / last) == contents(original / last)
    assert len(list(tmp_path.glob("copy/checkpoints/superseded-step-00000006-*/checkpoint.json"))) == 1


def test_a_url_that_holds_anything_else_is_refused(config_file, original, lost, verdict, tmp_path):
    def refusal(run_dir, url, *keys):
        return verdict(run_dir, *PRUNING, f"checkpoint.url={url}", *keys)

    assert f"belongs to the run in {original}/main" in refusal(tmp_path / "main", f"file://{original}/copy")
    assert "also named main" in refusal(tmp_path / "other", lost)
    assert "went on in another folder" in refusal(original / "main", lost)
    assert "outside the run folder" in refusal(tmp_path / "main", f"file://{tmp_path}/main/copy")
    assert "checkpoint.url: cannot open" in refusal(tmp_path / "main", "nothing://bucket/run")

    before = contents(tmp_path / "copy")
    job = try_to_train(config_file, tmp_path / "main", *PRUNING, f"checkpoint.url={lost}", "optimizer.lr=0.1")
    assert job.failed and f"{lost} holds another experiment" in job.output
    assert list(contents(tmp_path / "main")) == [".lock"] and contents(tmp_path / "copy") == before

    (tmp_path / "copy/history.jsonl").unlink()
    assert "already holds checkpoints" in refusal(tmp_path / "main", lost)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("checkpoint.url=s3://me:secret@bucket/run", "takes no password"),
        ("checkpoint.branch_from=s3://bucket/run?token=secret", "takes no password"),
        ("checkpoint.url=/mnt/run", "give a URL"),
        ("checkpoint.url=file://mnt/run", "names one folder"),
        ("checkpoint.url=s3://bucket/run*", "names one folder"),
        ("checkpoint.url=s3://", "names one folder"),
    ],
)
def test_an_address_that_is_wrong_is_refused(config_file, key, message):
    with pytest.raises(UserError, match=message) as refusal:
        load_config(str(config_file), [key])
    assert "secret" not in str(refusal.value)


def test_a_branch_and_a_model_come_from_a_url(config_file, original, tmp_path, monkeypatch):
    url = f"file://{original}/copy"
    train(config_file, tmp_path / "branch", *SMALL, f"checkpoint.branch_from={url}/checkpoints/step-00000004/")
    assert losses(tmp_path / "branch") == losses(original / "main")[4:]
    assert not (tmp_path / "branch/.origin").exists()
    assert load_config(str(tmp_path / "branch")).checkpoint.branch_from == remote.url_of(url, 4)

    monkeypatch.setenv("LONGCARRY_CACHE", str(tmp_path / "cache"))
    downloaded, _ = open_model(url)
    local, _ = open_model(str(original / "main"))
    torch.testing.assert_close(downloaded.state_dict(), local.state_dict(), rtol=0, atol=0)
    assert not list(tmp_path.glob("cache/**/optimizer"))
