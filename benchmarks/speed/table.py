"""The results: rows in a JSON-lines file, and the Markdown table made of them."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

# The `what` of the rows that describe the machine, and the `side` of the two that give its roofline.
MACHINE = "this machine"
PRODUCT = "matrix product"
COPY = "copy"
COLUMNS = ("what", "side", "time", "tokens/s", "peak memory", "× peer", "of floor", "values off by", "note")


class Row(NamedTuple):
    """The rows of one `what` do the same amount of work. A later row of the same `side` replaces an earlier one."""

    what: str
    side: str
    seconds: float = 0.0
    memory: float = 0.0  # The peak, in bytes.
    is_peer: bool = False
    tokens: int = 0
    flops: float = 0.0  # The least arithmetic that the work needs.
    traffic: float = 0.0  # The fewest bytes that it must read and write.
    error: float | None = None  # The relative error, or None for a side that is compared with no other.
    tolerance: float = 0.0
    problem: str = ""  # Rows with the same problem must have the same `values`.
    values: Sequence[float] = ()
    note: str = ""
    failure: str = ""

    @property
    def differs(self) -> bool:
        return self.error is not None and (math.isnan(self.error) or self.error > self.tolerance)


def append(path: Path, row: Row) -> None:
    with path.open("a") as file:
        file.write(json.dumps(row._asdict()) + "\n")


def read(path: Path) -> list[Row]:
    rows = (Row(**json.loads(line)) for line in path.read_text().splitlines())
    latest = list({(row.what, row.side): row for row in rows}.values())
    return [_compared(row, latest) for row in latest]


def _compared(row: Row, rows: list[Row]) -> Row:
    """The row, with its worst relative difference from the other rows of the same problem as its error."""
    gaps = []
    for other in rows:
        if row.problem and other.problem == row.problem and other is not row:
            gaps += [abs(ours / theirs - 1) for ours, theirs in zip(row.values, other.values, strict=True)]
    if not gaps:
        return row
    return row._replace(error=math.nan if any(map(math.isnan, gaps)) else max(gaps))


def _floor_seconds(row: Row, rows: list[Row]) -> float:
    """The least time that the row's work could take on this machine, or 0 if that is not known."""
    machine = {other.side: other for other in rows if other.what == MACHINE}
    if row.what == MACHINE or PRODUCT not in machine or COPY not in machine:
        return 0.0
    product = machine[PRODUCT]
    copy = machine[COPY]
    return max(row.flops / product.flops * product.seconds, row.traffic / copy.traffic * copy.seconds)


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    decimals = 3 if seconds < 0.01 else 1
    return f"{1000 * seconds:.{decimals}f} ms"


def _timing_cells(row: Row, rows: list[Row]) -> list[str]:
    """The columns from "time" to "of floor"."""
    if not row.seconds:
        return [""] * 5
    peers = [other.seconds for other in rows if other.what == row.what and other.is_peer and not other.differs]
    floor = _floor_seconds(row, rows)
    return [
        _duration(row.seconds),
        f"{row.tokens / row.seconds:,.0f}" if row.tokens else "",
        f"{row.memory / 2**20:,.0f} MiB" if row.memory else "",
        f"{min(peers) / row.seconds:.2f}" if peers else "",
        f"{floor / row.seconds:.0%}" if floor else "",
    ]


def _cells(row: Row, rows: list[Row]) -> list[str]:
    """All columns but the first."""
    error = "" if row.error is None else f"{row.error:.0e}"
    if row.differs:
        error += " DIFFERENT"
    note = f"FAILED: {row.failure}" if row.failure else row.note
    return [row.side, *_timing_cells(row, rows), error, note.replace("|", "/")]


def render(rows: list[Row]) -> str:
    lines = [COLUMNS, ["---"] * len(COLUMNS)]
    for what in dict.fromkeys(row.what for row in rows):
        label = what
        for row in rows:
            if row.what == what:
                lines.append([label, *_cells(row, rows)])
                label = ""  # Only the first row of a group names it.
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = 0  # The notes are not padded.
    text = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
    for row in rows:
        if row.differs:
            off = f"off by {row.error:.1e}, where {row.tolerance:.0e} is allowed"
            text.append(f"\n**THE VALUES DIFFER, so this time means nothing: {row.what}, {row.side}: {off}.**")
    return "\n".join(text) + "\n"
