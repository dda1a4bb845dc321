"""What longcarry leaves to the `webdataset` package, and what that costs."""

import subprocess
import sys
import tracemalloc
from contextlib import closing

import numpy as np
import webdataset

from longcarry.data.files.storage import File
from longcarry.data.formats.tar_members import read_members
from longcarry.data.shards.writer import ShardWriter
from tests.data.support import TEXTS, text_tar, write_tar

SHARD_AND_INDEX = """
import sys
from longcarry.launch.cli import main

tar, out = sys.argv[1:]
main(["shard", tar, "--out", out, "--tokenizer", "bytes"])
main(["inspect", tar, "--tokenizer", "bytes"])
assert "torch" not in sys.modules

import torch, webdataset

assert issubclass(webdataset.WebDataset, torch.utils.data.IterableDataset)
"""


def test_sharding_and_indexing_load_no_torch_and_leave_the_usual_webdataset_to_others(tmp_path):
    command = [sys.executable, "-c", SHARD_AND_INDEX, text_tar(tmp_path / "a.tar", TEXTS), tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_members_fall_into_the_samples_that_the_stock_reader_gives(tmp_path):
    names = ["a.txt", "a.meta.JSON", "v1.2/a.txt", "v1.2/a.tokens.npy", "./b c.txt", "__meta__/e.txt"]
    tar = str(write_tar(tmp_path / "a.tar", [(name, "text") for name in names]))
    stock = []
    for sample in webdataset.WebDataset([tar], shardshuffle=False):
        stock += [(sample["__key__"], extension) for extension in sample if not extension.startswith("__")]
    ours = [(member.sample, member.extension) for member in read_members(File.at(tar), None)]
    assert len(ours) == 5
    assert ours == stock


def test_the_writer_keeps_only_its_index_of_each_document(tmp_path):
    documents = 5000
    ids = np.arange(10)
    with closing(ShardWriter(tmp_path, "shard", 10**9)) as writer:
        writer.add(ids)
        tracemalloc.start()
        for _ in range(documents):
            writer.add(ids)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 64 * documents  # a column of the index takes 24 bytes, and a tar header that is kept takes 300
