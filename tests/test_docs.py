"""The README's commands and the manual's Python examples, as they are written.

They run in a folder where the names of the hub's model and of the GPU recipes are those of small stand-ins.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import urllib.request
from contextlib import chdir, suppress
from multiprocessing import forkserver
from pathlib import Path

import pytest

from longcarry.configs.load import RECIPES
from longcarry.data.tokenizer import SEPARATOR
from tests.launch.ranks import HANG_SECONDS, column, command, metrics, reserved_port, wait_until
from tests.model.trained import SIZES, random_model
from tests.slurm.cluster import started
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("docs")

MODEL = "Qwen/Qwen2-0.5B"
RUN = Path("runs/qwen2-0.5b-dsrn")
SMALL = {
    "data": {"lanes": 32, "chunk": 16, "chunks_per_step": 2},
    "train": {"steps": 2, "micro_batch": 32, "precision": "fp32"},
    "eval": {"tokens": 1, "recall": [], "pictures": False},
}
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
}


def readme_commands():
    lines = re.findall(r"^    (\S.*)$", (ROOT / "README.md").read_text(), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def python_examples():
    examples = []
    for page in sorted(ROOT.glob("docs/*.md")):
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        for number, code in enumerate(blocks):
            examples.append(pytest.param(code, id=f"{page.name}-{number}"))
    return examples


@pytest.fixture(scope="module", autouse=True)
def fork_server():
    """Start the server before any test changes folder, because it finds the modules to preload in the checkout."""
    forkserver.ensure_running()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("readme")
    for name in ("launch", "slurm"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "corpus").mkdir()
    records = (json.dumps({"text": f"The river rises in valley {number}."}) + "\n" for number in range(5000))
    (folder / "corpus/rivers.jsonl").write_text("".join(records))

    random_model().save_pretrained(folder / MODEL)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([SEPARATOR])
    tokenizer.save(str(folder / MODEL / "tokenizer.json"))

    memory = {"window": 8, "dsrn": {"state_dim": 8}}
    models_keys = {"qwen2-0.5b-dsrn": SIZES | memory | {"eos_token_id": 256}, "qwen2-0.5b-staged": memory}
    for recipe, model in models_keys.items():
        keys = {"base": str(RECIPES / f"{recipe}.yaml"), "run_dir": f"runs/{recipe}", "model": model}
        (folder / recipe).write_text(json.dumps(keys | SMALL))
    return folder


def run_longcarry(words):
    job = command(1, *words[1:])
    assert not job.failed, job.output


def run_deepspeed(words):
    launcher = ["deepspeed", "--num_accelerators=1", f"--master_port={reserved_port()}"]
    done = subprocess.run([*launcher, *words[1:]], env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def run_sbatch(words):
    """On the tests' two nodes, whose GPUs are stand-ins. The run is finished, and the job must find it so."""
    if not (shutil.which("slurmd") or os.environ.get("CI")):
        return
    fitted = shlex.join(words[1:]).replace("-N 4 --gpus-per-node 8", "-N 2 --gpus-per-node 1")
    with started() as cluster:
        job = cluster.submit(*shlex.split(fitted), cwd=Path.cwd(), **ENVIRONMENT)
        assert cluster.outcome(job) == "COMPLETED"
    assert "nothing to do" in Path(f"longcarry-{job}.log").read_text()


def run_tensorboard(words):
    port = reserved_port()
    no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def shows_the_held_out_loss():
        with suppress(OSError), no_proxy.open(f"http://127.0.0.1:{port}/data/plugin/scalars/tags") as answer:
            return b"val_loss" in answer.read()

    arguments = [*words, "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(arguments, env=os.environ | ENVIRONMENT, start_new_session=True) as server:
        try:
            wait_until(shows_the_held_out_loss, HANG_SECONDS, "TensorBoard")
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def look_for_make_target(words):
    """Only check that the target exists. `make test` runs this file, so it cannot be run from here."""
    assert subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, capture_output=True).returncode == 0


RUNNERS = {
    "longcarry": run_longcarry,
    "deepspeed": run_deepspeed,
    "sbatch": run_sbatch,
    "tensorboard": run_tensorboard,
    "make": look_for_make_target,
}


def test_the_readmes_commands_run_in_their_order(folder):
    with chdir(folder):
        for words in readme_commands():
            if words[0] != "source":
                RUNNERS[words[0]](words)
    for run in (RUN, "runs/qwen2-0.5b-staged"):
        assert column(metrics(folder / run), "step") == [1, 2] and "val_loss" in metrics(folder / run)[-1]
    assert (folder / "model/config.json").exists()


@pytest.fixture(scope="module")
def with_models(tmp_path_factory):
    """A folder with what the examples open."""
    folder = tmp_path_factory.mktemp("examples")
    with chdir(folder):
        run_longcarry(["longcarry", "train", "tiny", "train.steps=1", "eval.tokens=1", "eval.pictures=false"])
        run_longcarry(["longcarry", "export", "runs/tiny", "--out", "after"])
    return folder


@pytest.mark.parametrize("code", python_examples())
def test_a_python_example_runs(with_models, code):
    names = {}
    with chdir(with_models):
        exec(code, names)
    assert names.keys() & {"model", "tokenizer"}
