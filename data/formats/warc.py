"""The text in WARC files: the `conversion` records, of which Common Crawl's WET files are made."""

from collections.abc import Iterator
from http.client import HTTPException, parse_headers
from io import BufferedReader

from longcarry.configs.errors import UserError
from longcarry.data.formats.records import MAX_BYTES, Record

ABOUT_THE_CRAWL = {"warcinfo", "metadata", "request", "revisit"}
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
            headers = parse_headers(stream)  # they are written as HTTP's are
            size = int(headers.get("Content-Length", ""))
        except (HTTPException, ValueError):
            raise UserError(f"{where}: is damaged: its headers give no Content-Length") from None
        kind = headers.get("WARC-Type")
        if kind != "conversion" and kind not in ABOUT_THE_CRAWL:
            raise UserError(
                f"{where}: is a {kind} record, which holds a page as it was fetched, not its text. "
                "Give the crawl's WET files, or extract the text into JSON Lines"
            )
        if not 0 <= size <= MAX_BYTES or len(data := stream.read(size)) < size:
            raise UserError(f"{where}: is damaged: its {size:,} bytes cannot be read")
        if kind == "conversion":
            yield Record(where, "cell", data)
