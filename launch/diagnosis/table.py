"""All ranks' findings as one table, which names the nodes that differ from the rest."""

from collections.abc import Iterable, Iterator
from itertools import chain
from statistics import median_high, multimode
from typing import NamedTuple

SLOW = 0.8  # a rank below this share of the median counts as slow
PASSED = "ok"


class Findings(NamedTuple):
    """What one rank has found."""

    rank: int
    node: str
    facts: dict[str, str]  # which should be the same everywhere
    checks: dict[str, str | None]  # what is wrong, if anything
    speeds: dict[str, float]


class Row(NamedTuple):
    subject: str
    nodes: str
    result: str
    odd_nodes: tuple[str, ...] = ()
    is_fault: bool = False  # a slow node is odd, but a run on it is still right


def _distinct(names: Iterable[str]) -> list[str]:
    """Each name once, in the order of first appearance."""
    return list(dict.fromkeys(names))


def rows_of(findings: list[Findings]) -> list[Row]:
    nodes = _distinct(one.node for one in findings)
    rows = [Row("ranks", "all", f"{len(findings)} on {len(nodes)} node{'s' if len(nodes) > 1 else ''}")]
    for subject in _distinct(chain.from_iterable(one.facts for one in findings)):
        values = [one.facts.get(subject, "none") for one in findings]
        commonest = multimode(values)
        rows += _by_value(subject, findings, values, commonest[0] if len(commonest) == 1 else None)
    for subject in _distinct(chain.from_iterable(one.checks for one in findings)):
        values = [one.checks.get(subject) or PASSED for one in findings]
        rows += _by_value(subject, findings, values, PASSED)
    for subject in _distinct(chain.from_iterable(one.speeds for one in findings)):
        rows += _by_node(subject, [one for one in findings if subject in one.speeds])
    return rows


def _by_value(subject: str, findings: list[Findings], values: list[str], usual: str | None) -> Iterator[Row]:
    """A row for each value. With no `usual` one, as when two nodes disagree, all are odd."""
    holders: dict[str, list[Findings]] = {}
    for one, value in zip(findings, values, strict=True):
        holders.setdefault(value, []).append(one)
    if usual is not None and usual in holders:
        del holders[usual]
        yield Row(subject, "the rest" if holders else "all", usual)
    for value, odd in holders.items():
        nodes = tuple(_distinct(one.node for one in odd))
        where = "all" if len(odd) == len(findings) else ", ".join(nodes)
        on_those_nodes = [one for one in findings if one.node in nodes]
        which = "" if len(on_those_nodes) == len(odd) else f"rank {', '.join(str(one.rank) for one in odd)}: "
        yield Row(subject, where, which + value.partition("\n")[0], nodes, is_fault=True)


def _by_node(subject: str, findings: list[Findings]) -> Iterator[Row]:
    """A row for each node, with the figure of each of its ranks."""
    usual = median_high(one.speeds[subject] for one in findings)
    for node in _distinct(one.node for one in findings):
        speeds = {one.rank: one.speeds[subject] for one in findings if one.node == node}
        result = " ".join(map(_figure, speeds.values()))
        slow = [str(rank) for rank, speed in speeds.items() if speed < SLOW * usual]
        if slow:
            result += f" (slow: rank {', '.join(slow)}; the median is {_figure(usual)})"
        yield Row(subject, node, result, (node,) if slow else ())


def _figure(speed: float) -> str:
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"


def _mark(row: Row) -> str:
    if row.is_fault:
        return "FAULT"
    return "slow" if row.odd_nodes else ""


def show(rows: list[Row]) -> str:
    subject_width = max(len(row.subject) for row in rows)
    nodes_width = min(24, max(len(row.nodes) for row in rows))
    lines = []
    for row in rows:
        lines.append(f"{_mark(row):<7}{row.subject:<{subject_width}}  {row.nodes:<{nodes_width}}  {row.result}")
    odd_nodes = _distinct(chain.from_iterable(row.odd_nodes for row in rows))
    return "\n".join([*lines, f"odd nodes: {', '.join(odd_nodes) or 'none'}"])
