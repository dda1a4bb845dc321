"""A trained model's safetensors under our names, read one tensor at a time."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.configs.pretrained import Pretrained, file_of
from longcarry.model.claims import EMBEDDING, HEAD

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# Each tensor of an Echo-Hybrid injector, with our weights that are stacked in its rows. None marks rows never read.
ECHO: dict[str, tuple[str | None, ...]] = {
    "norm_fast.weight": ("norm",),
    "gru_cell.weight_ih": ("W_z", None, "W_r"),
    "gru_cell.bias_ih": ("b_z", None, "b_r"),
    "gru_cell.weight_hh": (None,),
    "gru_cell.bias_hh": (None,),
    "linear_pred.weight": ("W_p",),
    "linear_gate.weight": ("W_g",),
    "linear_gate.bias": ("b_g",),
    "linear_memory.weight": ("W_m",),
    "linear_memory.bias": ("b_m",),
    "linear_read.weight": ("W_read",),
    "surprise_lambda": ("lambda_",),
}


class Place(NamedTuple):
    file: Path
    key: str
    rows: slice | EllipsisType
    shape: tuple[int, ...]


class StoredWeights:
    """Refuses files that hold more, less or other than `shapes`. `tied` says that the head will not be asked for."""

    def __init__(self, source: Pretrained, shapes: Mapping[str, Sequence[int]], tied: bool) -> None:
        places = dict(_places(source))
        self._places = places
        either = places.get(EMBEDDING) or places.get(HEAD)
        if either and source.fields.get("tie_word_embeddings"):  # such files may hold the one matrix under either name
            places |= {name: either for name in (EMBEDDING, HEAD) if name not in places}
            shapes = {**shapes, HEAD: shapes[EMBEDDING]}
        faults = [f"{name} is missing" for name in shapes if name not in places]
        for name, (_, key, _, shape) in places.items():
            if name not in shapes:
                faults.append(f"{key} belongs to nothing that longcarry implements")
            elif shape != tuple(shapes[name]):
                faults.append(f"{key} gives the shape {list(shape)}, not {list(shapes[name])}")
        if faults:
            more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise UserError(f"the weights of {source.name} do not fit its config.json: {'; '.join(faults[:3])}{more}")
        if tied and places[HEAD] != places[EMBEDDING] and not torch.equal(self[HEAD], self[EMBEDDING]):
            raise UserError(
                f"{source.name} holds a head that differs from its embedding; "
                "set model.tie_word_embeddings=false, or correct that key in its config.json"
            )

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Tensor:
        """In fp32. The file is mapped only while it is read, so no process comes to hold the whole model."""
        file, key, rows, _ = self._places[name]
        with safe_open(file, "pt") as tensors:
            return tensors.get_tensor(key)[rows].to(torch.float32, copy=True)


def _places(source: Pretrained) -> Iterator[tuple[str, Place]]:
    for file in _files(source.name):
        try:
            with safe_open(file, "pt") as tensors:
                shapes = {key: tensors.get_slice(key).get_shape() for key in tensors.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{file} is damaged: {error}") from None
        for key, shape in shapes.items():
            names = _names(key, source)
            for part, name in enumerate(names):
                if name:
                    yield name, _place(file, key, shape, part, len(names))


def _place(file: Path, key: str, shape: Sequence[int], part: int, parts: int) -> Place:
    """One of the equal parts that are stacked in a tensor's rows."""
    if not shape:  # a scalar has no rows
        return Place(file, key, ..., ())
    count = shape[0] // parts
    return Place(file, key, slice(part * count, (part + 1) * count), (count, *shape[1:]))


def _files(name: str) -> Iterator[Path]:
    if single := file_of(name, SINGLE):
        yield single
        return
    if not (index := file_of(name, INDEX)):
        raise UserError(f"cannot get {SINGLE} or {INDEX} of {name}; pickled weights (.bin, .pt) are never loaded")
    try:
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{index} is damaged") from None
    for shard in shards:
        if not (path := file_of(name, shard)):
            raise UserError(f"cannot get {shard} of {name}")
        yield path


def _names(key: str, source: Pretrained) -> Sequence[str | None]:
    injector = re.fullmatch(r"model\.memory_injectors\.(\d+)\.(.+)", key)
    if injector and injector[2] in ECHO and source.model.dsrn:
        layer = (int(injector[1]) + 1) * source.model.dsrn.stride - 1
        return [name and f"injectors.{layer}.{name}" for name in ECHO[injector[2]]]
    if key.endswith("rotary_emb.inv_freq"):  # older files hold this, and transformers works it out afresh too
        return [None]
    return [key.removeprefix("model.").removeprefix("backbone.")]
