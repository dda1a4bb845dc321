"""A trained model's config.json as a `ModelConfig`, and what may be added to it without changing its logits."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from longcarry.configs.errors import UserError
from longcarry.configs.schema import ModelConfig

EXPORT_VERSION = 2
GENERATION = "generation_config.json"
SINKS = 4  # weights that were trained with full attention lean on a document's first tokens
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# By model_type, the context length that transformers takes where config.json gives none.
CONTEXTS = {"qwen2": 32_768, "llama": 2048, "mistral": 131_072, "echo_hybrid": 32_768, "longcarry": None}
# Keys that change what a model computes, each with the one value that is implemented.
FEATURES = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "attention_dropout": 0,
    "is_causal": True,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_mrope": False,
    "dual_chunk_attention_config": None,
    "quantization_config": None,
    "surprise_temperature_alpha": 0,
}


class Pretrained(NamedTuple):
    name: str
    model: ModelConfig  # as it stands; with full attention, its window is its context length
    fields: dict[str, Any]  # its config.json

    @property
    def has_window(self) -> bool:
        return _window(self.fields) is not None

    def defaults(self, window: int) -> dict[str, Any]:
        """The `model` section that a user's keys go over. `window` bounds that of a source with full attention."""
        section = self.model.model_dump()
        return section if self.has_window else section | {"window": min(window, self.model.window), "sinks": SINKS}

    def check(self, model: ModelConfig) -> None:
        if conflicts := list(self._conflicts(model)):
            raise UserError("\n".join(conflicts))

    def _conflicts(self, model: ModelConfig) -> Iterator[str]:
        own = _fixed(self.model)
        asked = _fixed(model)
        for key, value in own.items():
            if asked.get(key) != value:
                given = json.dumps(asked.get(key))
                yield f"model.{key} is {given}, but {self.name} has {json.dumps(value)}; its logits would change"
        if model.tie_word_embeddings and not self.fields.get("tie_word_embeddings"):
            yield f"model.tie_word_embeddings is true, but {self.name} has a head of its own"


def _fixed(model: ModelConfig) -> dict[str, Any]:
    """What trained weights depend on."""
    keys = (*SIZES, "num_key_value_heads", "rope_theta", "rms_norm_eps", "attention_bias")
    fixed = {key: getattr(model, key) for key in keys} | {"moda.softcap": model.softcap}
    if model.dsrn:
        fixed |= {"dsrn.stride": model.dsrn.stride, "dsrn.state_dim": model.dsrn.state_dim}
    if model.has_linear_path:
        fixed["moda.linear"] = True
    if model.moda and model.has_depth_path:
        fixed |= {"moda.depth": True, "moda.depth_kv_heads": model.moda.depth_kv_heads}
    for name, entry in model.memories.items():
        for key, value in entry.model_dump(exclude={"file", "code"}).items():
            fixed[f"memories.{name}.{key}"] = value
        fixed[f"memories.{name}.code"] = f"the text whose SHA-256 begins {entry.digest[:12]}"
    return fixed


def place_of(name: str) -> str:
    """A folder's absolute path, or else the name as it is."""
    folder = Path(os.path.expanduser(name))  # noqa: PTH111, as a Path raises on an unknown user
    return str(folder.absolute()) if name and folder.is_dir() else name


def file_of(name: str, file: str) -> Path | None:
    """In a folder, or fetched from the hub into its cache. None if there is no such file."""
    if (place := Path(place_of(name))).is_absolute() and place.is_dir():
        return place / file if (place / file).is_file() else None
    if os.path.isfile(os.path.expanduser(name)):  # noqa: PTH111, PTH113
        raise UserError(f"{name} is a file; name the folder that holds it")
    if name.startswith(("/", ".", "~")):
        raise UserError(f"{name} is not a folder")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, file))
    except EntryNotFoundError:  # offline, that is any file that the cache lacks
        return None
    except Exception as error:  # the hub's errors share no narrower class across its releases
        raise UserError(f"{name} is not a folder, and cannot be had from the hub: {error}") from None


def json_object(content: bytes, what: str) -> dict[str, Any]:
    try:
        fields = json.loads(content)
    except ValueError as error:
        raise UserError(f"{what} is damaged: {error}") from None
    if not isinstance(fields, dict):
        raise UserError(f"{what} is damaged: it is not a JSON object")
    return fields


def stop_ids_of(name: str) -> list[int]:
    """The ids at which transformers ends the model's text."""
    for file in (GENERATION, "config.json"):
        if (path := file_of(name, file)) and (stop_ids := stop_ids_in(path.read_bytes(), str(path))):
            return stop_ids
    return []


def stop_ids_in(content: bytes, what: str) -> list[int]:
    given = json_object(content, what).get("eos_token_id")
    if given is None:
        return []
    stop_ids = given if isinstance(given, list) else [given]
    if not all(isinstance(number, int) for number in stop_ids):
        raise UserError(f"{what} has the eos_token_id {json.dumps(given)}, which is neither an id nor a list of ids")
    return [number for number in stop_ids if number >= 0]


def read_pretrained(name: str) -> Pretrained:
    """`name` is a folder or a hub name."""
    if not (path := file_of(name, "config.json")):
        raise UserError(
            f"cannot get the config.json of {name}, which must be a model's folder, or a hub name that is within "
            "reach or in the cache; a run becomes such a folder with `longcarry export`"
        )
    try:
        fields = json.loads(path.read_bytes())
        return Pretrained(name, model_of(fields, name), fields)
    except KeyError as error:
        raise UserError(f"{path} lacks {error}") from None
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip() for fault in error.errors())
        raise UserError(f"{path} gives no valid shape: {'; '.join(faults)}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def model_of(fields: dict[str, Any], name: str) -> ModelConfig:
    kind = fields["model_type"]
    export = fields.get("longcarry") or {}
    if kind not in CONTEXTS:
        raise UserError(f"{name} has model_type {kind}; longcarry reads {', '.join(CONTEXTS)}")
    if export.get("version", 0) > EXPORT_VERSION:
        raise UserError(f"{name} has format version {export['version']}; upgrade longcarry to read it")
    section = {key: fields[key] for key in SIZES} | {
        "num_key_value_heads": fields.get("num_key_value_heads") or fields["num_attention_heads"],
        "rope_theta": _rope(fields).get("rope_theta") or fields.get("rope_theta") or 10_000,
        "rms_norm_eps": fields.get("rms_norm_eps", 1e-6),
        "attention_bias": kind in ("qwen2", "echo_hybrid"),
        "tie_word_embeddings": fields.get("tie_word_embeddings", False),
        # Not the config's own, which in a chat model is the end of a turn.
        "eos_token_id": (export.get("tokenizer") or {}).get("eos_id"),
        "window": _window(fields) or fields.get("max_position_embeddings", CONTEXTS[kind]),
    }
    if kind == "longcarry":
        section |= {key: fields[key] for key in ("attention_bias", "sinks", "dsrn", "moda")}
        section["memories"] = fields.get("memories")  # version 1 has no such key
    if kind == "echo_hybrid":
        names = {"stride": "dsrn_injection_stride", "state_dim": "dsrn_state_dim", "gate_bias_init": "gate_bias_init"}
        section["dsrn"] = {ours: fields[theirs] for ours, theirs in names.items() if theirs in fields}
        section["tie_word_embeddings"] = False  # its code trains the head apart, whatever its config says
    model = ModelConfig.model_validate(section)
    if missing := list(_not_implemented(fields, model)):
        features = ", ".join(f"{key}={json.dumps(fields[key])}" for key in missing)
        raise UserError(f"{name} has {features}, which longcarry does not implement")
    return model


def _rope(fields: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters` where 4 wrote `rope_theta` and `rope_scaling`."""
    return fields.get("rope_scaling") or fields.get("rope_parameters") or {}


def _is_plain_rope(settings: dict[str, Any]) -> bool:
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    return all(key == "rope_theta" or (key, value) in plain.items() for key, value in settings.items())


def _sliding_layers(fields: dict[str, Any]) -> set[bool]:
    if not fields.get("use_sliding_window") or fields.get("sliding_window", 4096) is None:
        return {False}
    if fields.get("layer_types"):
        return {kind == "sliding_attention" for kind in fields["layer_types"]}
    return {layer >= fields.get("max_window_layers", 28) for layer in range(fields["num_hidden_layers"])}


def _window(fields: dict[str, Any]) -> int | None:
    if fields["model_type"] == "longcarry":
        return fields["window"]
    slides = fields["model_type"] == "mistral" or _sliding_layers(fields) == {True}
    return fields.get("sliding_window", 4096) if slides else None


def _not_implemented(fields: dict[str, Any], model: ModelConfig) -> Iterator[str]:
    implemented = FEATURES | {"head_dim": model.head_dim}
    if fields["model_type"] == "llama":  # whose attention_bias puts one on o_proj too
        implemented |= {"attention_bias": False, "sliding_window": None, "use_sliding_window": False}
    yield from (key for key, value in implemented.items() if fields.get(key) not in (None, value))
    for key in ("rope_scaling", "rope_parameters"):
        if not _is_plain_rope(fields.get(key) or {}):
            yield key
    if len(_sliding_layers(fields)) > 1:  # a window in some layers only
        yield next(key for key in ("layer_types", "max_window_layers", "use_sliding_window") if fields.get(key))
    if fields["model_type"] not in ("longcarry", "echo_hybrid") and fields.get("auto_map"):  # code of its own
        yield "auto_map"
