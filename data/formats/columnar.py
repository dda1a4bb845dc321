"""Read the rows of Parquet and Arrow files."""

import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import pyarrow
from pyarrow import types

from longcarry.configs.errors import UserError
from longcarry.data.files.storage import BLOCK, File
from longcarry.data.formats.fields import choose_among
from longcarry.data.formats.records import MAX_BYTES, TOO_LONG, Record

ROWS_AT_ONCE = 64
TEXT_TYPES = {"string", "large_string", "string_view", "binary", "large_binary", "binary_view", "null"}


def parquet_rows(stream: io.BufferedReader, file: File, field: str) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    _require_uncompressed(file)
    reader = ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True)
    _require_field(reader.schema_arrow, field, file.path)
    yield from _rows(reader.iter_batches(ROWS_AT_ONCE, columns=[field], use_threads=False), file.path, field)


def arrow_rows(stream: io.BufferedReader, file: File, field: str) -> Iterator[Record]:
    """Read both of Arrow's formats: the stream, which `datasets` writes, and the file, which is Feather."""
    try:
        if stream.peek().startswith(b"ARROW1"):
            _require_uncompressed(file)
            reader = pyarrow.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pyarrow.ipc.open_stream(stream)
            batches = reader
        _require_field(reader.schema, field, file.path)
        yield from _rows(batches, file.path, field)
    except UnicodeDecodeError:
        raise UserError(f"{file.path} is damaged: a column's name is not UTF-8") from None
    except MemoryError:
        raise UserError(f"{file.path} is damaged, or has a batch that does not fit in memory") from None


def _require_uncompressed(file: File) -> None:
    if file.compression:
        raise UserError(f"{file.path}: this format is read from its end, which compression hides; unpack it")


def _require_field(schema: Any, field: str, path: str) -> None:
    columns = dict(_leaves(schema, ""))
    readable = [name for name, kind in columns.items() if _is_text(kind) or _is_ids(kind)]
    if field not in readable:
        fault = f"{field!r} holds {columns[field]}, not text" if field in columns else f"no field {field!r}"
        raise UserError(f"{path}: {fault}; {choose_among(readable)}")


def _leaves(fields: Any, outer: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the type of each column, going into structs."""
    for field in fields:
        if types.is_struct(field.type):
            yield from _leaves(field.type, f"{outer}{field.name}.")
        else:
            yield outer + field.name, field.type


def _is_text(kind: Any) -> bool:
    return str(kind.value_type if types.is_dictionary(kind) else kind) in TEXT_TYPES


def _is_ids(kind: Any) -> bool:
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return bool(is_list and types.is_integer(kind.value_type))


def _rows(batches: Iterable[Any], path: str, field: str) -> Iterator[Record]:
    cells = chain.from_iterable(_cells(batch, field) for batch in batches)
    for number, cell in enumerate(cells, 1):
        where = f"{path}, row {number}"
        if cell is None:
            yield Record.fault(where, "holds null, not text")
        elif len(cell) > MAX_BYTES:
            yield Record.fault(where, TOO_LONG)
        elif isinstance(cell, list):
            yield Record(where, "json", json.dumps(cell).encode())
        else:
            yield Record(where, "cell", cell)


def _cells(batch: Any, field: str) -> Iterator[bytes | list[int] | None]:
    if field in batch.schema.names:
        column = batch.column(batch.schema.names.index(field))
    else:
        table = pyarrow.Table.from_batches([batch])
        while field not in table.column_names:
            table = table.flatten()  # this names a struct's fields as in `doc.text`
        column = table.column(field).combine_chunks()
    # Text is taken as bytes, so that bad UTF-8 spoils only its own row.
    if column.type == pyarrow.string():
        column = column.view(pyarrow.binary())  # a cast would first load all of pyarrow.compute
    elif _is_text(column.type):
        column = column.cast(pyarrow.large_binary())
    column.validate(full=True)  # Arrow files have no checksums, and a damaged offset would be followed
    for first in range(0, len(column), ROWS_AT_ONCE):
        yield from column.slice(first, ROWS_AT_ONCE).to_pylist()
