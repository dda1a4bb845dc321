"""Users' files as records: a text file is one, and so is a line of JSON Lines, a row of a table, a sample of a tar."""

import io
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO

from longcarry.configs.errors import UserError
from longcarry.data.files.compression import COMPRESSIONS
from longcarry.data.files.storage import BLOCK, File, open_stream
from longcarry.data.formats.delimited import delimited_rows
from longcarry.data.formats.ids_as_text import refuse_ids_as_text
from longcarry.data.formats.json_values import NOT_BY_LINE, json_values
from longcarry.data.formats.names import BY_SUFFIX, OF_TOKENS, many_documents_in
from longcarry.data.formats.records import MAX_BYTES, TOO_LONG, BadRecord, Record, decode, decode_text
from longcarry.data.formats.tars import choose_members, documents_in
from longcarry.data.formats.warc import warc_records
from longcarry.data.prepare.token_files import token_records
from longcarry.data.tokenizer import Tokenizer


def format_of(file: File) -> str | None:
    """As the user gave it, or as the name tells it."""
    return file.format or BY_SUFFIX.get(file.kind)


def read_records(
    file: File, field: str, member: str | None = None, on_read: Callable[[int], object] = int
) -> Iterator[Record]:
    """A damaged file raises here. A bad record raises only when it is decoded, so that it can be skipped."""
    format = format_of(file) or "text"
    if format == "tar":
        choice, _ = choose_members([file], member, field)
        yield from (found.record for found in documents_in(file, choice, field, on_read))
        return
    with open_stream(file, on_read) as stream:
        if format == "text":
            yield _whole(stream, file)
            return
        start = stream.peek()
        _refuse_wrapped(start, file)
        if format == "lines":
            yield from _lines(stream, file.path, "txt")
        elif format == "jsonl":
            yield from json_values(stream, file.path) if NOT_BY_LINE.match(start) else _lines(stream, file.path, "line")
        elif format == "warc":
            yield from warc_records(stream, file.path)
        elif format in ("parquet", "arrow"):
            from longcarry.data.formats.columnar import arrow_rows, parquet_rows  # pyarrow is slow to import

            yield from (parquet_rows if format == "parquet" else arrow_rows)(stream, file, field)
        else:
            yield from delimited_rows(stream, file.path, field, format)


def records_to_shard(
    file: File, field: str, member: str | None, ids: bool | None, tokenizer: Tokenizer, on_read: Callable[[int], object]
) -> Iterator[Record]:
    """As `read_records`, and of token files too. `ids` is whether the user said that the records hold token ids."""
    if format_of(file) in OF_TOKENS:
        if ids is False:
            raise UserError(f"{file.path} is a file of token ids; leave out --no-ids")
        with open_stream(file, on_read) as stream:
            yield from token_records(stream, file, tokenizer, bool(ids))
        return
    records = read_records(file, field, member, on_read)
    for record in records if ids is None else ():
        is_judged = _judge(record, field)
        yield record
        if is_judged:
            break
    yield from records


def _judge(record: Record, field: str) -> bool:
    """Refuses a file whose first document is not prose. False for a blank or bad record, which tells nothing."""
    with suppress(BadRecord):
        document = decode(record, field)
        if isinstance(document, str):
            refuse_ids_as_text(document, record.where)
            return bool(document) and not document.isspace()
        if len(document):
            raise UserError(f"{record.where}: holds token ids, not text; if --tokenizer made them, pass --ids")
    return False


def read_documents(path: Path, field: str = "text") -> Iterator[str]:
    """For files that the caller knows: one whose name tells no format is taken whole."""
    return (decode_text(record, field) for record in read_records(File.at(str(path)), field))


def _refuse_wrapped(start: bytes, file: File) -> None:
    """Every record of such a file would be a bad one, for a reason that none of them shows."""
    for name, compression in COMPRESSIONS.items():
        if compression.signature.match(start):
            advice = "unpack it once" if file.compression else f"add {compression.suffixes[0]} to its name"
            raise UserError(f"{file.path} holds {name} data; {advice}")
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UserError(f"{file.path} is UTF-16 text; save it as UTF-8")


def _whole(stream: IO[bytes], file: File) -> Record:
    start = stream.read(BLOCK)
    if not file.format and (format := many_documents_in(start)):
        raise UserError(
            f"{file.path} is named as text, and looks like many documents. "
            f"Pass --format {format} to read each, or --format text to take the file as one"
        )
    data = start
    if len(start) == BLOCK and file.size <= MAX_BYTES:
        data += stream.read(MAX_BYTES + 1 - BLOCK)
    if max(file.size, len(data)) > MAX_BYTES:
        return Record.fault(file.path, f"{TOO_LONG}, or pass --format lines if each line is one")
    return Record(file.path, "txt", data)


def _lines(stream: IO[bytes], path: str, kind: str) -> Iterator[Record]:
    text = io.TextIOWrapper(stream, "latin-1")  # finds any line ending, and leaves the bytes as they are
    for number in count(1):
        if not (line := text.readline(MAX_BYTES + 1).encode("latin-1")):
            return
        if len(line) > MAX_BYTES:
            yield Record.fault(f"{path}, line {number}", TOO_LONG)
            while line and not line.endswith(b"\n"):
                line = text.readline(BLOCK).encode("latin-1")
        elif line.lstrip(b"\xef\xbb\xbf \t\n"):
            yield Record(f"{path}, line {number}", kind, line if kind == "line" else line.removesuffix(b"\n"))


def standard_library() -> dict[str, list[Path]]:
    """The running Python's own source, with every 20th file held out."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    tops = [path for path in sorted(root.iterdir()) if path.name not in left_out]
    files = [file for top in tops for file in (sorted(top.rglob("*.py")) if top.is_dir() else [top])]
    files = [file for file in files if file.suffix == ".py" and left_out.isdisjoint(file.relative_to(root).parts)]
    return {"train": [file for index, file in enumerate(files) if index % 20], "validation": files[::20]}
