"""The results: rows in a JSON-lines file, and the Markdown table made of them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

MACHINE, PRODUCT, COPY = "this machine", "matrix product", "copy"
COLUMNS = ("what", "side", "time", "tokens/s", "peak memory", "× peer", "of floor", "values off by", "note")


class Row(NamedTuple):
    """The rows of one `what` do the same amount of work. A later row of the same `side` replaces an earlier one."""

    what: str
    side: str
    seconds: float = 0.0
    memory: float = 0.0  # bytes, at the peak
    is_peer: bool = False
    tokens: int = 0
    flops: float = 0.0  # the least arithmetic,
    traffic: float = 0.0  # and the least bytes read and written
    error: float | None = None  # relative; a side that is compared with no other has None
    tolerance: float = 0.0
    problem: str = ""  # rows with the same one must have the same `values`
    values: Sequence[float] = ()
    note: str = ""
    failure: str = ""

    @property
    def differs(self) -> bool:
        return self.error is not None and not self.error <= self.tolerance


def append(path: Path, row: Row) -> None:
    with path.open("a") as file:
        file.write(json.dumps(row._asdict()) + "\n")


def read(path: Path) -> list[Row]:
    rows = (Row(**json.loads(line)) for line in path.read_text().splitlines())
    latest = list({(row.what, row.side): row for row in rows}.values())
    return [_compared(row, latest) for row in latest]


def _compared(row: Row, rows: list[Row]) -> Row:
    others = [other for other in rows if row.problem and other.problem == row.problem and other is not row]
    gaps = [abs(a / b - 1) for other in others for a, b in zip(row.values, other.values, strict=True)]
    return row._replace(error=max(gaps, key=lambda gap: (gap != gap, gap))) if gaps else row  # a NaN is the worst


def _cells(row: Row, rows: list[Row]) -> list[str]:
    machine = {other.side: other for other in rows if other.what == MACHINE}
    peers = [other.seconds for other in rows if other.what == row.what and other.is_peer and not other.differs]
    floor = 0.0
    if machine.keys() >= {PRODUCT, COPY} and row.what != MACHINE:
        product, copy = machine[PRODUCT], machine[COPY]
        floor = max(row.flops / product.flops * product.seconds, row.traffic / copy.traffic * copy.seconds)
    time = f"{row.seconds:.2f} s" if row.seconds >= 1 else f"{1000 * row.seconds:.{3 if row.seconds < 0.01 else 1}f} ms"
    timed = [
        time,
        f"{row.tokens / row.seconds:,.0f}" if row.tokens and row.seconds else "",
        f"{row.memory / 2**20:,.0f} MiB" if row.memory else "",
        f"{min(peers) / row.seconds:.2f}" if peers and row.seconds else "",
        f"{floor / row.seconds:.0%}" if floor and row.seconds else "",
    ]
    error = "" if row.error is None else f"{row.error:.0e}{' DIFFERENT' if row.differs else ''}"
    note = f"FAILED: {row.failure}" if row.failure else row.note
    return [row.what, row.side, *(timed if row.seconds else [""] * len(timed)), error, note.replace("|", "/")]


def render(rows: list[Row]) -> str:
    lines = [COLUMNS, ["---"] * len(COLUMNS)]
    for what in dict.fromkeys(row.what for row in rows):
        first, *rest = (_cells(row, rows) for row in rows if row.what == what)
        lines += [first, *(["", *cells[1:]] for cells in rest)]
    widths = [*(max(len(line[column]) for line in lines) for column in range(len(COLUMNS) - 1)), 0]
    text = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
    for row in rows:
        if row.differs:
            off = f"off by {row.error:.1e}, where {row.tolerance:.0e} is allowed"
            text.append(f"\n**THE VALUES DIFFER, so this time means nothing: {row.what}, {row.side}: {off}.**")
    return "\n".join(text) + "\n"
