"""The export format, version 2: a Hugging Face folder. docs/export.md describes it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save

from longcarry.configs.output import filling
from longcarry.configs.pretrained import EXPORT_VERSION, GENERATION, SIZES
from longcarry.configs.schema import ModelConfig
from longcarry.model.claims import HEAD
from longcarry.model.hub.card import model_card
from longcarry.model.hub.verify import verify_export
from longcarry.model.hub.vocabulary import Vocabulary
from longcarry.model.stored import INDEX
from longcarry.model.weights import WeightOf, shapes_of

CODE = Path(__file__).with_name("modeling_longcarry.py")
SHARD_BYTES = 2 * 10**9
QWEN2_CONTEXT = 32_768

Files = Iterator[tuple[str, bytes]]


def is_stock(model: ModelConfig) -> bool:
    """Whether transformers' own Qwen2 computes it."""
    return not (model.has_memory or model.softcap or model.sinks)


def write_export(
    out: Path,
    model: ModelConfig,
    weight_of: WeightOf,
    vocabulary: Vocabulary | None,
    history: str,
    dtype: torch.dtype = torch.float32,
    shard_bytes: int = SHARD_BYTES,
    stop_ids: Sequence[int] = (),
) -> float:
    """Returns the relative error of the logits that transformers gets from the files. If they differ, none is kept.

    `history` is a sentence for the model card. Generated text ends at the EOS and at `stop_ids`.
    """
    with filling(out, last="config.json") as draft:
        for name, content in _weight_files(model, weight_of, dtype, shard_bytes):
            (draft / name).write_bytes(content)
        for name, content in _other_files(model, vocabulary, history, dtype, stop_ids):
            (draft / name).write_bytes(content)
        return verify_export(draft, model, weight_of, dtype, is_stock(model))


def _weight_files(model: ModelConfig, weight_of: WeightOf, dtype: torch.dtype, shard_bytes: int) -> Files:
    stock = is_stock(model)
    own_shapes = shapes_of(model)
    # Qwen2 always has the biases that Llama's shape lacks.
    shapes = shapes_of(model.model_copy(update={"attention_bias": True})) if stock else own_shapes
    names = {}  # ours, by the key in the files
    for name in shapes:
        key = name if stock and name == HEAD else f"model.{name}"
        names[key] = name

    def tensor(name: str) -> torch.Tensor:
        weight = weight_of(name, shapes[name]) if name in own_shapes else torch.zeros(shapes[name])
        return weight.to(dtype).contiguous()

    split = split_state_dict_into_shards_factory(
        {key: shapes[name] for key, name in names.items()},
        get_storage_size=lambda shape: shape.numel() * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, keys in split.filename_to_tensors.items():
        yield file, save({key: tensor(names[key]) for key in keys}, {"format": "pt"})
    if split.is_sharded:
        yield INDEX, _json({"metadata": split.metadata, "weight_map": split.tensor_to_filename})


def _other_files(
    model: ModelConfig, vocabulary: Vocabulary | None, history: str, dtype: torch.dtype, stop_ids: Sequence[int]
) -> Files:
    stock = is_stock(model)
    eos = vocabulary.record["eos_id"] if vocabulary else model.eos_token_id
    bos = vocabulary.record["bos_id"] if vocabulary else None
    if vocabulary:
        yield from vocabulary.exported(stock).items()
    if not stock:
        yield CODE.name, CODE.read_bytes()
    stops = [number for number in dict.fromkeys([eos, *stop_ids]) if number is not None]
    # With the EOS as padding, `generate` never guesses a mask from token ids.
    yield GENERATION, _json({"bos_token_id": bos, "eos_token_id": stops or None, "pad_token_id": eos})
    yield "README.md", model_card(model, stock, history).encode()
    shared = {*SIZES, "num_key_value_heads", "rms_norm_eps", "tie_word_embeddings"}
    config = _architecture(model) | model.model_dump(include=shared)
    config |= {
        "rope_theta": model.rope_theta,  # for tools that read transformers 4's name
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_theta},
        "hidden_act": "silu",
        "bos_token_id": bos,
        "eos_token_id": eos,
        "dtype": str(dtype).removeprefix("torch."),
        "longcarry": {"version": EXPORT_VERSION, "tokenizer": vocabulary and vocabulary.record},
    }
    yield "config.json", _json(config)


def _architecture(model: ModelConfig) -> dict[str, Any]:
    if is_stock(model):
        return {
            "model_type": "qwen2",
            "architectures": ["Qwen2ForCausalLM"],
            "use_sliding_window": True,
            "sliding_window": model.window,
            "max_window_layers": 0,  # the layers from this one on slide
            "max_position_embeddings": max(QWEN2_CONTEXT, model.window),
        }
    classes = {"AutoConfig": "LongcarryConfig", "AutoModelForCausalLM": "LongcarryForCausalLM"}
    own_keys = model.model_dump(mode="json", include={"attention_bias", "window", "sinks", "dsrn", "moda", "memories"})
    for entry in own_keys["memories"].values():
        entry["file"] = Path(entry["file"]).name  # an export names no folder of the machine that made it
    return {
        "model_type": "longcarry",
        "architectures": [classes["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{CODE.stem}.{name}" for auto, name in classes.items()},
        **own_keys,
    }


def _json(fields: dict[str, Any]) -> bytes:
    return f"{json.dumps(fields, indent=2)}\n".encode()
