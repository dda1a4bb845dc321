"""The committed prices, above which tests/cuda/test_prices.py lets no case of ours rise."""

import json
import sys
from importlib import metadata

from benchmarks.calculated.bill import Price
from tests.cuda.null_gpu import HERE

FILE = HERE / "prices.json"
ALLOWED_RISE = 0.02


def torch_release() -> str:
    """Each release generates other kernels, so prices hold for one only."""
    return metadata.version("torch").partition("+")[0]


def figures(price: Price) -> dict[str, float]:
    bills = {"pass": price.one_pass, "update": price.update}
    return {part: round(bill.ms(), 2) for part, bill in bills.items() if bill}


def committed() -> dict[str, dict[str, float]] | None:
    """Each case's figures, or None if they are for another release of torch."""
    content = json.loads(FILE.read_text())
    return content["calculated ms"] if content["torch"] == torch_release() else None


def write(name: str, price: Price) -> None:
    """Other cases keep their prices."""
    cases = committed() or {}
    cases[name] = figures(price)
    content = {"torch": torch_release(), "calculated ms": dict(sorted(cases.items()))}
    FILE.write_text(json.dumps(content, indent=2) + "\n")


def _faults(name: str, price: Price) -> list[str]:
    """A sentence for each of the case's figures that has risen too far."""
    old = (committed() or {}).get(name)
    if old is None:
        return [f"{name} has no committed price under torch {torch_release()}"]
    new = figures(price)
    risen = [part for part in new if new[part] > old[part] * (1 + ALLOWED_RISE)]
    return [f"{name}: the calculated price of one {part} rose from {old[part]} to {new[part]} ms" for part in risen]


def check(prices: dict[str, Price]) -> None:
    faults = [fault for name, price in prices.items() for fault in _faults(name, price)]
    if faults:
        remedy = f'If that is meant: make bench ARGS="calculated --write-prices {" ".join(prices)}"'
        sys.exit("\n".join([*faults, remedy]))
