"""Shards and a config for runs that take a second or two."""

import json

import numpy as np

from longcarry.data.shards.writer import write_shards
from longcarry.data.tokenizer import BYTES

MODEL = {
    "vocab_size": 257,
    "hidden_size": 20,  # so that few weights divide by 3 ranks
    "intermediate_size": 31,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "window": 8,
    "sinks": 2,
    "dsrn": {"stride": 1, "state_dim": 7, "half_life": [1, 64]},
    "moda": {"depth_kv_heads": 1, "softcap": 5},
}


def counting_documents(count, seed=0, longest=90):
    """Easy to learn, and no two alike."""
    random = np.random.default_rng(seed)
    return [(random.integers(256) + np.arange(random.integers(1, longest))) % 256 for _ in range(count)]


def write_run(folder):
    """Five lanes, which neither two nor three ranks divide. Returns the config's path."""
    write_shards(counting_documents(120), folder / "train", BYTES, shard_tokens=3000)
    write_shards(counting_documents(9, seed=1), folder / "validation", BYTES)
    data = {"train": f"{folder}/train", "validation": f"{folder}/validation"}
    config = {
        "model": MODEL,
        "data": data | {"lanes": 5, "chunk": 16, "chunks_per_step": 2},
        "train": {"steps": 6, "micro_batch": 5, "precision": "fp32"},
        "optimizer": {"lr": 0.02, "warmup_steps": 2, "clip": 0.5, "eps": 1e-6},
        "eval": {"every": 3, "pictures": False},
        "checkpoint": {"every": 3},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder / "config.yaml"
