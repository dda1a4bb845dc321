"""Users' files as records: a text file is one, and so is a line of JSON Lines, a row of Parquet, a sample of a tar."""

import io
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import IO

from longcarry.configs.errors import UserError
from longcarry.data.listing import each_once, files_by_pattern, real_path
from longcarry.data.records import MAX_BYTES, TOO_LONG, Record, decode_text, no_field
from longcarry.data.storage import BLOCK, File, opened
from longcarry.data.tars import documents_in, first_documents

JSON_LINES = {".jsonl", ".ndjson", ".json"}
MANY_DOCUMENTS = {*JSON_LINES, ".parquet", ".tar"}
STRAYS_NAMED = 5
NOT_TEXT = {".xz", ".zip", ".arrow", ".npy", ".pdf"}


def input_files(inputs: Sequence[str], out: Path) -> list[File]:
    """What `longcarry shard` reads: the inputs' files, without those of its own output."""
    inside, groups = f"{out.resolve()}/", []
    for pattern, found in files_by_pattern(inputs).items():
        groups.append(files := [file for file in found if not real_path(file.path).startswith(inside)])
        if file := next((file for file in files if file.kind in NOT_TEXT), None):
            raise UserError(f"{file.path}: cannot read {file.kind} files; give text files, JSON Lines, Parquet or tars")
        _refuse_strays(pattern, files)
    return each_once(groups)


def _refuse_strays(pattern: str, files: list[File]) -> None:
    """A README or a backup beside files of many documents would become one raw document."""
    many = [file for file in files if file.kind in MANY_DOCUMENTS]
    strays = sorted(file.path for file in files if file.kind not in MANY_DOCUMENTS and file.size)
    if many and strays:
        folder = os.path.commonprefix([file.path for file in files]).rpartition("/")[0]  # noqa: RUF071, for URLs
        names = ", ".join(path.removeprefix(f"{folder}/") for path in strays[:STRAYS_NAMED])
        more = f" and {len(strays) - STRAYS_NAMED:,} more" * (len(strays) > STRAYS_NAMED)
        ends = sorted({_ending(file) for file in many})
        end = ends[0] if len(ends) == 1 else f"{{{','.join(ends)}}}"
        raise UserError(
            f"{pattern} holds files of many documents, and also {names}{more}, which would each be one document. "
            f"Give '{folder}/**/*{end}' to leave those out; any that are wanted can be further inputs"
        )


def _ending(file: File) -> str:
    """Its kind and compression, as they are spelt."""
    suffixes = Path(file.path).suffixes
    return "".join(suffixes[-2 if file.compression and suffixes[-1].lower() != ".tgz" else -1 :])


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
