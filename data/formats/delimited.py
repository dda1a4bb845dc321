"""Read the rows of CSV and TSV files.

pyarrow's reader lets a quote that is never closed swallow the rest of the file, so this reads with `csv`.
"""

import csv
import io
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

from longcarry.configs.errors import UserError
from longcarry.data.formats.fields import choose_among
from longcarry.data.formats.records import MAX_BYTES, Record

DELIMITERS = ",;\t"  # spreadsheets save CSV with semicolons wherever the comma is the decimal mark


def delimited_rows(stream: IO[bytes], path: str, field: str, format: str) -> Iterator[Record]:
    """Yield the `field` cell of each row. The first line that is not blank names the columns."""
    csv.field_size_limit(MAX_BYTES)
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")  # so that bad UTF-8 spoils only its own row
    lines = iter(partial(text.readline, 2 * MAX_BYTES), "")
    blank_lines = 0
    for header in lines:
        if header.strip(f"{DELIMITERS} \n"):
            break
        blank_lines += 1
    else:
        return
    rows = csv.reader(chain([header], lines), strict=True, **_dialect(header, format))
    line = blank_lines + 1  # the line on which the next row begins
    try:
        names = [name.strip() for name in next(rows)]
        column = _column(names, field, path)
        line = blank_lines + rows.line_num + 1
        for row in rows:
            where = f"{path}, line {line}"
            if format == "tsv" and _could_be_several_rows(row, len(names)):
                raise UserError(
                    f"{where}: a quoted cell holds lines that could each be a row. "
                    "Pass --format plain-tsv if they are rows, or --format csv if they are one cell"
                )
            if len(row) == len(names):
                yield Record(where, "cell", row[column].encode(errors="surrogateescape"))
            elif any(cell.strip() for cell in row):
                yield Record.fault(where, f"has {len(row)} cells, and the header has {len(names)}")
            line = blank_lines + rows.line_num + 1
    except csv.Error as error:
        advice = "If quotes are plain text in this file, pass --format plain-tsv; or else mend it"
        if rows.dialect.delimiter != "\t" or format == "plain-tsv":
            advice = 'Mend it: a cell that begins with " must end with one, and have any other doubled'
        raise UserError(f"{path}, line {line}: the row cannot be read ({error!s}). {advice}") from None


def _could_be_several_rows(row: list[str], columns: int) -> bool:
    """Whether each line of this row would be a complete row, if its quotes were plain text."""
    lines = "\t".join(row).split("\n")
    return columns > 1 and len(lines) > 1 and all(line.count("\t") == columns - 1 for line in lines)


def _dialect(header: str, format: str) -> dict[str, Any]:
    """Infer the options of `csv.reader` from the header line."""
    if format == "plain-tsv":
        return {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
    outside_quotes = "".join(header.split('"')[::2])
    delimiter = max(DELIMITERS, key=outside_quotes.count)
    if format == "tsv" and ("\t" in header or delimiter not in outside_quotes):
        return {"delimiter": "\t"}
    is_spaced = 0 < outside_quotes.count(delimiter) == outside_quotes.count(f"{delimiter} ")
    return {"delimiter": delimiter, "skipinitialspace": is_spaced}


def _column(names: list[str], field: str, path: str) -> int:
    """Find the column by its exact name, or failing that by its name in any case."""
    found = [column for column, name in enumerate(names) if name == field]
    if not found:
        found = [column for column, name in enumerate(names) if name.lower() == field.lower()]
    if not found:
        choices = choose_among([name[:80] for name in names if name])
        raise UserError(
            f"{path}: no field {field!r}. The first line must name the columns, so remove any title above it, "
            f"or add it if it is missing; if it does name them, {choices}"
        )
    if len(found) > 1:
        raise UserError(f"{path}: {len(found)} columns are named {field!r}; rename the others")
    return found[0]
