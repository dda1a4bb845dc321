import pytest

from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES
from tests.runs import counting_documents


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """Bytes serve any recipe, since no value is computed. Documents are long and short, for up to 1,024 lanes."""
    folder = tmp_path_factory.mktemp("shards")
    write_shards(counting_documents(1100, longest=6000), folder / "train", BYTES)
    write_shards(counting_documents(40, seed=1, longest=3000), folder / "validation", BYTES)
    return folder


@pytest.fixture
def short_run(shards, tmp_path):
    """The keys that let a recipe run here. Its model and its batch stay as they are."""
    data = [f"data.train={shards}/train", f"data.validation={shards}/validation", "model.eos_token_id=null"]
    return [f"run_dir={tmp_path}/run", *data, "eval.tokens=1", "eval.pictures=false", "checkpoint.keep=1"]
