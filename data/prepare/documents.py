"""Read users' files as records. A record is a text file, a line of JSON Lines, a table's row or a tar's sample."""

import io
import sysconfig
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO

from longcarry.configs.errors import UserError
from longcarry.data.files.compression import COMPRESSIONS
from longcarry.data.files.storage import BLOCK, File, OnRead, ignore_progress, open_stream
from longcarry.data.formats.delimited import delimited_rows
from longcarry.data.formats.ids_as_text import refuse_ids_as_text
from longcarry.data.formats.json_values import NOT_BY_LINE, json_values
from longcarry.data.formats.names import BY_SUFFIX, TOKEN_FORMATS, many_documents_in
from longcarry.data.formats.records import MAX_BYTES, TOO_LONG, BadRecord, Record, decode, decode_text
from longcarry.data.formats.tars import choose_members, documents_in
from longcarry.data.formats.warc import warc_records
from longcarry.data.prepare.settings import Settings
from longcarry.data.prepare.token_files import token_records
from longcarry.data.tokenizer import Tokenizer


def format_of(file: File) -> str | None:
    """Return the format that the user gave, or else the one that the file's name tells."""
    return file.format or BY_SUFFIX.get(file.kind)


def read_records(
    file: File, field: str, member: str | None = None, on_read: OnRead = ignore_progress
) -> Iterator[Record]:
    """A damaged file raises here. A bad record raises only when it is decoded, so that it can be skipped."""
    format = format_of(file) or "text"
    if format == "tar":
        choice, _ = choose_members([file], member, field)
        yield from (found.record for found in documents_in(file, choice, field, on_read))
        return
    with open_stream(file, on_read) as stream:
        if format == "text":
            yield _whole_file(stream, file)
            return
        start = stream.peek()
        _refuse_compressed_or_utf16(start, file)
        if format == "lines":
            yield from _lines(stream, file.path, "txt")
        elif format == "jsonl" and NOT_BY_LINE.match(start):
            yield from json_values(stream, file.path)
        elif format == "jsonl":
            yield from _lines(stream, file.path, "line")
        elif format == "warc":
            yield from warc_records(stream, file.path)
        elif format in ("parquet", "arrow"):
            from longcarry.data.formats.columnar import arrow_rows, parquet_rows  # pyarrow is slow to import

            read_rows = parquet_rows if format == "parquet" else arrow_rows
            yield from read_rows(stream, file, field)
        else:
            yield from delimited_rows(stream, file.path, field, format)


def records_to_shard(file: File, settings: Settings, tokenizer: Tokenizer, on_read: OnRead) -> Iterator[Record]:
    """Like `read_records`, but it reads token files too, and refuses token ids that the user has not declared."""
    if format_of(file) in TOKEN_FORMATS:
        if settings.ids is False:
            raise UserError(f"{file.path} is a file of token ids; leave out --no-ids")
        with open_stream(file, on_read) as stream:
            yield from token_records(stream, file, tokenizer, is_stated=bool(settings.ids))
        return
    is_settled = settings.ids is not None  # whether the file is known to hold ids, or known to hold text
    for record in read_records(file, settings.field, settings.member, on_read):
        if not is_settled:
            is_settled = _confirm_text(record, settings.field)
        yield record


def _confirm_text(record: Record, field: str) -> bool:
    """Return True for text, and refuse token ids. Return False for a blank or bad record, which shows neither."""
    try:
        document = decode(record, field)
    except BadRecord:
        return False
    if isinstance(document, str):
        refuse_ids_as_text(document, record.where)
        return bool(document) and not document.isspace()
    if len(document):
        raise UserError(f"{record.where}: holds token ids, not text; if --tokenizer made them, pass --ids")
    return False


def read_documents(path: Path, field: str = "text") -> Iterator[str]:
    """Yield the texts of a file that the caller trusts. If its name tells no format, it is one document."""
    return (decode_text(record, field) for record in read_records(File.at(str(path)), field))


def _refuse_compressed_or_utf16(start: bytes, file: File) -> None:
    """Every record of such a file would be bad, and no record's own message would give the cause."""
    for name, compression in COMPRESSIONS.items():
        if compression.signature.match(start):
            advice = "unpack it once" if file.compression else f"add {compression.suffixes[0]} to its name"
            raise UserError(f"{file.path} holds {name} data; {advice}")
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UserError(f"{file.path} is UTF-16 text; save it as UTF-8")


def _whole_file(stream: IO[bytes], file: File) -> Record:
    start = stream.read(BLOCK)
    format = None if file.format else many_documents_in(start)
    if format:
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
    text = io.TextIOWrapper(stream, "latin-1")  # this finds any line ending, and leaves the other bytes as they are
    for number in count(1):
        line = text.readline(MAX_BYTES + 1).encode("latin-1")
        if not line:
            return
        if len(line) > MAX_BYTES:
            yield Record.fault(f"{path}, line {number}", TOO_LONG)
            while line and not line.endswith(b"\n"):
                line = text.readline(BLOCK).encode("latin-1")
        elif line.lstrip(b"\xef\xbb\xbf \t\n"):
            yield Record(f"{path}, line {number}", kind, line if kind == "line" else line.removesuffix(b"\n"))


def standard_library() -> dict[str, list[Path]]:
    """List the running Python's own source files by split. Every 20th file is held out."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    files = []
    for path in sorted(root.iterdir()):
        if path.name in left_out:
            continue
        if path.is_dir():
            files += sorted(path.rglob("*.py"))
        elif path.suffix == ".py":
            files.append(path)
    files = [file for file in files if left_out.isdisjoint(file.relative_to(root).parts)]
    train = [file for number, file in enumerate(files) if number % 20 != 0]
    return {"train": train, "validation": files[::20]}
