import io
import json
import tarfile
from itertools import islice

import numpy as np
import pytest

from longcarry.configs.data import DataConfig, Source
from longcarry.data.loader.batches import batches
from longcarry.data.loader.layout import assign_lanes
from longcarry.data.loader.mixture import Mixture
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.sources import open_source
from longcarry.launch.cli import main

TEXTS = ["one\ntwo", "größer 大きい 🙂", "a <|endoftext|> b", "x\u2028y" * 400]


def numbered(count, name="document"):
    """No two alike, and of many lengths."""
    return [f"{name} {n}: {'la ' * (n * 7 % 23)}end" for n in range(count)]


def json_lines(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in texts))
    return path


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def write_tar(path, members):
    """`members` are pairs of a name and its bytes or text."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as tar:
        for name, content in members:
            data = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return path


def text_tar(path, texts):
    return write_tar(path, [(f"{n}.txt", text) for n, text in enumerate(texts)])


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def shard(out, *inputs, tokenizer="bytes"):
    main(["shard", *map(str, inputs), "--out", str(out), *(["--tokenizer", str(tokenizer)] if tokenizer else [])])
    return out


def refusal(out, *inputs, tokenizer="bytes"):
    """What `longcarry shard` says as it refuses."""
    with pytest.raises(SystemExit) as leaving:
        shard(out, *inputs, tokenizer=tokenizer)
    return str(leaving.value)


def opened(path, lanes=2, tokenizer="bytes", **keys):
    path = tuple(map(str, path)) if isinstance(path, list) else str(path)
    return open_source(Source(path=path, **keys), lanes, tokenizer and str(tokenizer))


def documents(corpus):
    corpus = corpus if isinstance(corpus, Corpus) else opened(corpus)
    return [document.tolist() for span in range(corpus.spans) for document in corpus.read(span)]


def texts(corpus):
    return [bytes(document).decode() for document in documents(corpus)]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def steps(corpus, count, cursors=None):
    """The tokens, starts and targets of two lanes by step, and the cursors after the last."""
    data = DataConfig(train="-", lanes=2, chunk=50)
    taken = list(islice(batches(Mixture.of(corpus), data, 0, assign_lanes(2, 2, 0, 1), cursors or {}), count))
    return [np.stack(batch.groups[0][0]).tolist() for batch in taken], taken[-1].cursors
