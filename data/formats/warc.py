"""Read the text in WARC files: the `conversion` records, of which Common Crawl's WET files are made."""

from collections.abc import Iterator
from http.client import HTTPException, parse_headers
from io import BufferedReader

from longcarry.configs.errors import UserError
from longcarry.data.formats.records import MAX_BYTES, Record

METADATA_TYPES = {"warcinfo", "metadata", "request", "revisit"}
LONGEST_LINE = 2**16


def warc_records(stream: BufferedReader, path: str) -> Iterator[Record]:
    number = 0
    while line := stream.readline(LONGEST_LINE):
        if line.isspace():
            continue
        number += 1
        where = f"{path}, record {number}"
        if not line.startswith(b"WARC/"):
            raise UserError(f"{where}: is damaged: it does not begin with WARC/")
        try:
            headers = parse_headers(stream)  # WARC's headers have the syntax of HTTP's
            size = int(headers.get("Content-Length", ""))
        except (HTTPException, ValueError):
            raise UserError(f"{where}: is damaged: its headers give no Content-Length") from None
        kind = headers.get("WARC-Type")
        if kind != "conversion" and kind not in METADATA_TYPES:
            raise UserError(
                f"{where}: is a {kind} record, which holds a page as it was fetched, not its text. "
                "Give the crawl's WET files, or extract the text into JSON Lines"
            )
        data = stream.read(size) if 0 <= size <= MAX_BYTES else b""
        if len(data) != size:
            raise UserError(f"{where}: is damaged: its {size:,} bytes cannot be read")
        if kind == "conversion":
            yield Record(where, "cell", data)
