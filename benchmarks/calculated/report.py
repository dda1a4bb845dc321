"""The prices as Markdown: tables of all cases, and a listing of one case's kernels."""

from collections.abc import Sequence

from benchmarks.calculated.bill import KINDS, Bill, Price
from benchmarks.calculated.cases import CASES


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The last column is not padded, since the names of kernels can be very long."""
    lines = [header, ["---"] * len(header), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    widths[-1] = 0
    text = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
    return "\n".join([title, "", *text, ""])


def _by_kind(bill: Bill) -> list[str]:
    return [*(f"{bill.ms(kind):.1f}" for kind in KINDS), f"{bill.ms():.1f}", f"{bill.launches:,.0f}"]


def _pass_row(name: str, prices: dict[str, Price]) -> list[str]:
    price = prices[name]
    rival = prices.get(CASES[name].rival)
    return [
        name,
        f"{price.tokens:,}",
        *_by_kind(price.one_pass),
        f"{1000 * price.tokens / price.one_pass.ms():,.0f}",
        f"{rival.one_pass.ms() / price.one_pass.ms():.2f}" if rival else "",
        f"{1000 * price.one_pass.host_seconds:.0f}",
        "" if price.replay_seconds is None else f"{1000 * price.replay_seconds:.1f}",
        f"{price.peak_memory / 2**30:.1f}",
    ]


def tables(prices: dict[str, Price]) -> str:
    header = ["case", "tokens", *KINDS, "all", "launches", "tokens/s", "× rival", "host", "host, replayed", "peak GiB"]
    passes = [_pass_row(name, prices) for name in prices]
    parts = [_table("One pass on an H100, in ms: calculated, not measured.", header, passes)]
    updates = []
    for name, price in prices.items():
        if price.update:
            updates.append([name, price.optimizer, *_by_kind(price.update), f"{1000 * price.update.host_seconds:.0f}"])
    if updates:
        header = ["case", "optimizer", *KINDS, "all", "launches", "host"]
        parts.append(_table("One update on an H100, in ms: calculated, not measured.", header, updates))
    return "\n".join(parts)


def _kernels(title: str, bill: Bill) -> str:
    rows = []
    for line in bill.lines:
        counts = [f"{line.calls:,}", f"{line.launches:,}"]
        amounts = [f"{line.traffic / 1e6:,.1f}", f"{line.flops / 1e9:,.1f}"]
        rows.append([f"{1000 * line.seconds:.3f}", *counts, *amounts, line.kind, line.name])
    header = ["ms", "calls", "launches", "MB", "GFLOP", "kind", "kernel"]
    return _table(f"{title}: {bill.repeats * bill.ms():.1f} ms on an H100, calculated, not measured.", header, rows)


def listing(name: str, price: Price) -> str:
    """Each line sums all calls of its kernel, and the costliest comes first."""
    repeats = price.one_pass.repeats
    parts = [_kernels(f"{name}, {repeats} passes" if repeats > 1 else f"{name}, one pass", price.one_pass)]
    if price.update:
        parts.append(_kernels(f"{name}, one update", price.update))
    return "\n".join(parts)
