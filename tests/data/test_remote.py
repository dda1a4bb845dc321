"""Against a web server and moto's S3 server on loopback, which drop connections and answer 503."""

import logging
import os
import pickle
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from werkzeug.serving import make_server
from werkzeug.utils import send_from_directory
from werkzeug.wrappers import Request, Response

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config
from longcarry.data.files import remote
from longcarry.data.loader.batches import pack
from longcarry.data.loader.lanes import Lane
from longcarry.data.loader.mixture import Mixture
from longcarry.launch.cli import main
from tests.data.support import contents, flip, json_lines, numbered, opened, refusal, shard, steps, text_tar, texts
from tests.launch.ranks import HANG_SECONDS, wait_until

ALL = numbered(120)


class Server:
    """`faults` are assigned to the next requests: a status, "drop", "no ranges", or None for a right answer."""

    def __init__(self, application):
        self.application = application
        self.faults = deque()
        self.requests = []
        self._lock = threading.Lock()
        self.refuses_lists = False

    def __call__(self, environ, start_response):
        self.requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"], environ.get("HTTP_RANGE")))
        with self._lock:
            fault = self.faults.popleft() if self.faults else None
        if self.refuses_lists and "list-type" in environ["QUERY_STRING"]:
            fault = 403
        if isinstance(fault, int):
            return Response(status=fault)(environ, start_response)
        if fault == "no ranges":
            environ.pop("HTTP_RANGE", None)
        body = b"".join(self.application(environ, start_response))
        return [body[: len(body) // 2] if fault == "drop" else body]

    @contextmanager
    def running(self):
        server = make_server("127.0.0.1", 0, self, threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.port}"
        server.shutdown()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    shard(
        folder / "ours",
        json_lines(folder / "raw/a.jsonl", ALL),
        "--train-tokenizer=270",
        "--shard-tokens=900",
        tokenizer=None,
    )
    pyarrow.parquet.write_table(pyarrow.table({"text": ALL}), folder / "raw/b.parquet", row_group_size=50)
    text_tar(folder / "tars/0.tar", ALL[:60]), text_tar(folder / "tars/1.tar.gz", ALL[60:])
    flip(shard(folder / "damaged", folder / "raw/a.jsonl") / "shard-000000.index.npy", 200)
    return folder


@pytest.fixture(scope="module", autouse=True)
def loopback_only(tmp_path_factory):
    kept = {
        key: value for key, value in os.environ.items() if not key.startswith("AWS_") and "proxy" not in key.lower()
    }
    empty = tmp_path_factory.mktemp("home") / "empty"
    empty.touch()
    dummies = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_DEFAULT_REGION": "us-east-1"}
    files = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "NETRC"], str(empty))
    switches = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1"}  # so that the retries are ours
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with (
        mock.patch.dict(os.environ, kept | dummies | files | switches, clear=True),
        mock.patch.object(remote, "FIRST_WAIT", 0.001),
    ):
        yield


@pytest.fixture(scope="module")
def web(folder, loopback_only):
    server = Server(Request.application(lambda request: send_from_directory(folder, request.path[1:], request.environ)))
    with server.running() as server.url:
        yield server


@pytest.fixture(scope="module")
def s3(folder, loopback_only):
    import boto3
    from moto.moto_server.werkzeug_app import create_backend_app

    server = Server(create_backend_app("s3"))
    with server.running() as os.environ["AWS_ENDPOINT_URL"]:
        client = boto3.client("s3")
        server.url = "s3://bucket"
        client.create_bucket(Bucket="bucket")
        for key, content in contents(folder).items():
            client.put_object(Bucket="bucket", Key=key, Body=content)
        yield server
    remote._file_system.cache_clear()


@pytest.fixture(autouse=True)
def own_readers():
    """So that no test's reading ahead takes the next one's faults."""
    with ThreadPoolExecutor(4) as readers, mock.patch("longcarry.data.loader.source_reader._prefetchers", readers):
        yield


@pytest.fixture(params=["web", "s3"])
def server(request):
    server = request.getfixturevalue(request.param)
    server.requests.clear()
    yield server
    server.faults.clear()


@pytest.mark.parametrize("path", ["ours", "tars/{0.tar,1.tar.gz}"])
def test_an_outage_changes_no_batch(server, folder, path):
    local = opened(folder / path)
    server.faults += [503, 503, 503, "drop", None, 500, None, "drop"]
    corpus = pickle.loads(pickle.dumps(opened(f"{server.url}/{path}")))
    assert corpus.manifest.fingerprint == local.manifest.fingerprint
    assert corpus.tokenizer_files() == local.tokenizer_files()
    server.faults += [503] * 5 + ["drop", None, 429, "drop", None, 503]
    first, cursors = steps(corpus, 20)
    assert first + steps(corpus, 10, cursors)[0] == steps(local, 30)[0] and not server.faults


def test_a_span_is_one_ranged_read_and_the_next_is_fetched_ahead(server):
    def reads():
        fetched = [(path, part) for method, path, part in server.requests if method == "GET" and part != "bytes=0-0"]
        return [(path, part) for path, part in fetched if "/shard-" in path]

    opened(f"{server.url}/ours")
    server.requests.clear()
    pack([Lane(Mixture.of(opened(f"{server.url}/ours")), 0, 2, 0)], 1, 1)
    wait_until(lambda: len(reads()) >= 2, HANG_SECONDS, "the next span")
    assert len(reads()) == 2 and all(path.endswith(".tar") and part for path, part in reads())


def test_retries_end_and_what_is_missing_or_forbidden_gets_none(server, monkeypatch):
    with pytest.raises(UserError, match="nothing is not a folder of shards"):
        opened(f"{server.url}/nothing")
    with pytest.raises(UserError, match=r"shard-000000\.index\.npy is damaged"):
        opened(f"{server.url}/damaged")
    corpus = opened(f"{server.url}/ours")
    server.faults += [403]
    with pytest.raises(UserError, match=r"no access to .*shard-000000\.tar"):
        corpus.read(0)
    monkeypatch.setenv("LONGCARRY_RETRY_SECONDS", "0.05")
    for path in ("ours", "tars/0.tar"):
        server.faults += [503] * 1000
        with pytest.raises(UserError, match=r"status 503, still after 0\.05 s"):
            opened(f"{server.url}/{path}")


def test_a_read_ahead_that_gave_up_is_tried_again_when_it_is_needed(web, folder, monkeypatch):
    corpus = opened(f"{web.url}/ours")
    monkeypatch.setenv("LONGCARRY_RETRY_SECONDS", "0")
    web.faults += [503]
    lane = Lane(Mixture.of(corpus), 0, 2, 0)
    assert lane.readers[0]._prefetched.exception()
    assert pack([lane], 1, 50).tokens[0].tolist() == steps(opened(folder / "ours"), 1)[0][0][0][0]


def test_shard_and_inspect_read_remote_files(server, tmp_path, capsys):
    server.faults += [None, 503, "drop", None, "drop", 503]
    out = shard(tmp_path, f"{server.url}/raw/{{a.jsonl,b.parquet}}", f"{server.url}/tars/1.tar.gz")
    assert texts(out) == ALL + ALL + ALL[60:]
    main(["inspect", f"{server.url}/ours"])
    assert "every shard is intact" in capsys.readouterr().out


def test_a_bucket_is_listed_and_a_web_server_is_not(s3, web):
    s3.faults += [503, 503]
    assert [texts(opened(f"s3://bucket/{path}")) for path in ("tars", "tars/*.tar*", "t*s/")] == [ALL] * 3
    assert texts(opened("s3://bucket/*/0.tar")) == ALL[:60]
    with pytest.raises(UserError, match="a web server lists no files"):
        opened(f"{web.url}/tars/*.tar")


def test_named_objects_need_no_permission_to_list(s3, tmp_path, monkeypatch):
    listed = contents(shard(tmp_path / "listed", "s3://bucket/raw/*"))
    monkeypatch.setattr(s3, "refuses_lists", True)
    assert "name the files" in refusal(tmp_path / "named", "s3://bucket/raw/*")
    assert contents(shard(tmp_path / "named", "s3://bucket/raw/{a.jsonl,b.parquet}")) == listed
    assert texts(opened("s3://bucket/tars/{0.tar,1.tar.gz}")) == ALL
    assert opened("s3://bucket/ours").manifest.documents == len(ALL)


def test_a_glob_that_fsspec_cannot_take_is_refused_with_one_that_it_can(s3, tmp_path):
    assert "write **/*.jsonl" in refusal(tmp_path, "s3://bucket/**.jsonl")
    assert texts(shard(tmp_path, "s3://bucket/**/*.jsonl")) == ALL


def test_a_server_without_ranges_is_refused(web):
    corpus = opened(f"{web.url}/ours")
    web.faults += ["no ranges"]
    with pytest.raises(UserError, match="does not serve ranges"):
        corpus.read(0)


@pytest.mark.parametrize("url", ["http://me:secret@127.0.0.1/a.tar", "http://127.0.0.1/a.tar?token=secret"])
def test_an_address_with_a_secret_is_refused_and_not_repeated(url, tmp_path):
    for command in (["shard", url, f"--out={tmp_path}", "--tokenizer=bytes"], ["inspect", url]):
        with pytest.raises(SystemExit, match="takes no password") as refusal:
            main(command)
        assert "secret" not in str(refusal.value)
    with pytest.raises(UserError, match="takes no password") as refusal:
        load_config("tiny", [f"data.train={url}"])
    assert "secret" not in str(refusal.value)
