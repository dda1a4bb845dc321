"""Users' files as records: a text file is one, and so is a line of JSON Lines, a row of Parquet, a sample of a tar."""

import io
import sysconfig
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import IO

from longcarry.configs.errors import UserError
from longcarry.data.records import MAX_BYTES, TOO_LONG, Record, decode_text, no_field
from longcarry.data.storage import BLOCK, File, opened
from longcarry.data.tars import documents_in, first_documents

JSON_LINES = {".jsonl", ".ndjson", ".json"}
NOT_TEXT = {".xz", ".zip", ".arrow", ".npy", ".pdf"}


def check_kind(file: File) -> None:
    if file.kind in NOT_TEXT:
        raise UserError(f"{file.path}: cannot read {file.kind} files; give text files, JSON Lines, Parquet or tars")


def read_records(
    file: File, field: str, member: str | None = None, on_read: Callable[[int], object] = int
) -> Iterator[Record]:
    """A damaged file raises here. A bad record raises only when it is decoded, so that it can be skipped."""
    if file.kind == ".tar":
        choice, _ = first_documents([file], member, field)
        yield from (found.record for found in documents_in(file, choice, field, on_read))
        return
    with opened(file, on_read) as stream:
        if file.kind == ".parquet":
            yield from _rows(stream, file.path, field)
        elif file.kind in JSON_LINES:
            yield from _lines(stream, file.path)
        elif file.size > MAX_BYTES or len(data := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
            yield Record.fault(file.path, TOO_LONG)
        else:
            yield Record(file.path, "txt", data)


def read_documents(path: Path, field: str = "text") -> Iterator[str]:
    return (decode_text(record, field) for record in read_records(File.at(str(path)), field))


def _lines(stream: IO[bytes], path: str) -> Iterator[Record]:
    text = io.TextIOWrapper(stream, "latin-1")  # finds any line ending, and leaves the bytes as they are
    for number in count(1):
        if not (line := text.readline(MAX_BYTES + 1).encode("latin-1")):
            return
        if len(line) > MAX_BYTES:
            yield Record.fault(f"{path}, line {number}", TOO_LONG)
            while line and not line.endswith(b"\n"):
                line = text.readline(BLOCK).encode("latin-1")
        elif line.lstrip(b"\xef\xbb\xbf \t\n"):
            yield Record(f"{path}, line {number}", "line", line)


def _rows(stream: IO[bytes], path: str, field: str) -> Iterator[Record]:
    from pyarrow.parquet import ParquetFile

    file = ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True)
    if field not in file.schema_arrow.names:
        raise UserError(f"{path}: {no_field(field, file.schema_arrow.names)}")
    cells = (cell for rows in file.iter_batches(64, columns=[field], use_threads=False) for cell in rows[0].to_pylist())
    for number, cell in enumerate(cells, 1):
        where, data = f"{path}, row {number}", cell.encode() if isinstance(cell, str) else cell
        if not isinstance(data, bytes):
            yield Record.fault(where, f"holds {'null' if cell is None else repr(cell)[:40]}, not text")
        else:
            yield Record(where, "cell", data) if len(data) <= MAX_BYTES else Record.fault(where, TOO_LONG)


def standard_library() -> dict[str, list[Path]]:
    """The running Python's own source, with every 20th file held out."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    tops = [path for path in sorted(root.iterdir()) if path.name not in left_out]
    files = [file for top in tops for file in (sorted(top.rglob("*.py")) if top.is_dir() else [top])]
    files = [file for file in files if file.suffix == ".py" and left_out.isdisjoint(file.relative_to(root).parts)]
    return {"train": [file for index, file in enumerate(files) if index % 20], "validation": files[::20]}
