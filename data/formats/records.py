"""A record is one document as it is stored: a text file, a line, a cell, or a member of a tar."""

import gzip
import io
import json
import zlib
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.data.formats.fields import is_ids, suggest_fields, value_of
from longcarry.data.formats.ids_as_text import parse_ids

MAX_BYTES = 2**28
TOO_LONG = f"is over the limit of {MAX_BYTES // 2**20} MiB a document; split it"


class BadRecord(UserError):
    """One record cannot be used, although the rest of its file can. `--skip-bad` leaves such records out."""


class Record(NamedTuple):
    """A document's bytes, before they are decoded.

    The kind says how to decode them: `txt`, `json` or `npy`, each perhaps with `.gz`; `line`, of JSON Lines; `cell`,
    which is plain UTF-8; `ids`, from a token file; or `fault`, whose data is a message that says what is wrong.
    """

    where: str  # the file and the place in it, for messages
    kind: str
    data: bytes

    @classmethod
    def fault(cls, where: str, what: str) -> "Record":
        return cls(where, "fault", what.encode())


def decode(record: Record, field: str) -> str | np.ndarray:
    """Return the record's text or its token ids. Nothing is ever unpickled."""
    where, kind, data = record
    try:
        if kind.endswith(".gz"):
            kind = kind.removesuffix(".gz")
            data = _gunzip(data)
        match kind:
            case "fault":
                raise ValueError(data.decode())
            case "npy":
                return _from_npy(data)
            case "json" | "line":
                return _from_json(data.decode("utf-8-sig"), field, is_line=kind == "line")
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
    text = decode(record, field)
    if not isinstance(text, str):
        raise BadRecord(f"{record.where}: holds token ids, where text is expected")
    return text


def decode_ids(record: Record, field: str) -> np.ndarray:
    """Decode a record that is known to hold token ids, which may have been printed as text."""
    document = decode(record, field)
    try:
        return parse_ids(document) if isinstance(document, str) else document
    except ValueError as error:
        raise BadRecord(f"{record.where}: {error}") from None


def without_outer_eos(ids: np.ndarray, eos: int) -> np.ndarray:
    """Strip the EOS ids from both ends, where other tools put them as separators or as padding."""
    if len(ids) == 0 or eos not in (int(ids[0]), int(ids[-1])):
        return ids
    body = np.flatnonzero(ids != eos)
    return ids[body[0] : body[-1] + 1] if len(body) else ids[:0]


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
    whole = value
    if isinstance(whole, dict):
        try:
            value = value_of(whole, field)
        except KeyError:
            raise ValueError(f"no field {field!r}; {suggest_fields(whole)}") from None
    elif is_line and not is_ids(value):
        raise ValueError(f"not a JSON object{hint}")
    if is_ids(value):
        ids = np.array(value)
        if ids.dtype != object:  # NumPy falls back on objects for a number that is too large
            return ids.astype(np.int64)
    if not isinstance(value, str):
        advice = f"; {suggest_fields(whole)}" if isinstance(whole, dict) and isinstance(value, dict | list) else ""
        raise ValueError(f"holds {json.dumps(value)[:40]}, not text{advice}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds half of a surrogate pair, {value[error.start]!a}") from None
    return value


class NpyHeader(NamedTuple):
    size: int  # of the header, in bytes
    ids: int  # how many follow it
    dtype: np.dtype


def npy_header(start: bytes) -> NpyHeader:
    """Parse the header in the first bytes of a .npy file, which must hold one row of integers."""
    # Bytes 6 and 7 give the version. The length of the rest follows, in two bytes for version 1 and in four since.
    length_end = 12 if start[6:7] > b"\1" else 10
    size = length_end + int.from_bytes(start[8:length_end], "little")
    count, dtype = _parse_npy_header(start[: min(size, 1024)])
    return NpyHeader(size, count, dtype)


def _from_npy(data: bytes) -> np.ndarray:
    begin, count, dtype = npy_header(data)
    if len(data) != begin + count * dtype.itemsize:
        raise ValueError(f"is damaged: its size does not fit its {count} ids")
    return np.frombuffer(data, dtype, count, begin)


@lru_cache(8192)  # parsing a header takes longer than everything else that is done with a document
def _parse_npy_header(header: bytes) -> tuple[int, np.dtype]:
    file = io.BytesIO(header)
    try:
        version, _ = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == 1 else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except Exception:  # NumPy lets through whatever Python's parser raises
        raise ValueError("is damaged: it has no .npy header") from None
    if dtype.kind not in "iu" or not shape or any(size != 1 for size in shape[:-1]):
        raise ValueError(f"holds {dtype} of shape {shape}, not one row of token ids")
    return shape[-1], dtype
