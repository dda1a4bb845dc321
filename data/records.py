"""A record is one document as it is stored: a text file, a line, a cell, or a member of a tar."""

import gzip
import io
import json
import zlib
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from longcarry.configs.errors import UserError

MAX_BYTES = 2**28
TOO_LONG = f"is over the limit of {MAX_BYTES // 2**20} MiB a document; split it"


class BadRecord(UserError):
    pass


class Record(NamedTuple):
    where: str
    kind: str  # txt, json, npy, each perhaps with .gz; line; cell; or fault, whose data says what is wrong
    data: bytes

    @classmethod
    def fault(cls, where: str, what: str) -> "Record":
        return cls(where, "fault", what.encode())


def decode(record: Record, field: str) -> str | np.ndarray:
    """Text, or token ids. Nothing is ever unpickled."""
    where, kind, data = record
    try:
        if kind.endswith(".gz"):
            kind, data = kind.removesuffix(".gz"), _gunzip(data)
        match kind:
            case "fault":
                raise ValueError(data.decode())
            case "npy":
                return _from_npy(data)
            case "json" | "line":
                return _from_json(data.decode("utf-8-sig"), field, kind == "line")
            case "cell":
                return data.decode()
        text = data.decode("utf-8-sig")
        if "\0" in text:
            raise ValueError("is not UTF-8 text (it holds a zero byte); save it as UTF-8, or leave it out")
        return text.replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise BadRecord(f"{where}: is not UTF-8 text (it holds the byte {byte:#04x}); save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise BadRecord(f"{where}: {error}") from None


def decode_text(record: Record, field: str) -> str:
    if not isinstance(text := decode(record, field), str):
        raise BadRecord(f"{record.where}: holds token ids, not text; data.train takes tars of those as they are")
    return text


def no_field(field: str, fields: Collection[str]) -> str:
    return f"no field {field!r}; choose one of {list(fields)} with --field, or a source's `field`"


def _gunzip(data: bytes) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"is damaged: {error}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(TOO_LONG)
    return data


def _from_json(text: str, field: str, is_line: bool) -> str | np.ndarray:
    hint = "; JSON Lines holds one whole object a line" if is_line else ""
    try:
        value: Any = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}){hint}") from None
    if isinstance(value, dict):
        if field not in value:
            raise ValueError(no_field(field, value))
        value = value[field]
    elif is_line:
        raise ValueError(f"not a JSON object{hint}")
    if isinstance(value, list) and set(map(type, value)) <= {int} and (ids := np.array(value)).dtype != object:
        return ids.astype(np.int64)
    if not isinstance(value, str):
        raise ValueError(f"holds {json.dumps(value)[:40]}, not text")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds half of a surrogate pair, {value[error.start]!a}") from None
    return value


def _from_npy(data: bytes) -> np.ndarray:
    wide = data[6:7] > b"\1"
    begin = 10 + 2 * wide + int.from_bytes(data[8 : 10 + 2 * wide], "little")
    count, dtype = _npy_header(data[: min(begin, 1024)])
    if len(data) != begin + count * dtype.itemsize:
        raise ValueError(f"is damaged: its size does not fit its {count} ids")
    return np.frombuffer(data, dtype, count, begin)


@lru_cache(8192)  # parsing one takes longer than all else that is done with a document
def _npy_header(header: bytes) -> tuple[int, np.dtype]:
    file, npy = io.BytesIO(header), np.lib.format
    try:
        shape, _, dtype = (npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0)(
            file
        )
    except Exception:  # numpy lets those of Python's parser through
        raise ValueError("is damaged: it has no .npy header") from None
    if dtype.kind not in "iu" or not shape or any(size != 1 for size in shape[:-1]):
        raise ValueError(f"holds {dtype} of shape {shape}, not one row of token ids")
    return shape[-1], dtype
