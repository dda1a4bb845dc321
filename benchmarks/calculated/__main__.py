"""Price a pass and an update on the null GPU, for longcarry and its rival. docs/calculated.md has the method."""

import argparse
import sys
from pathlib import Path

from benchmarks.calculated import gate, report
from benchmarks.calculated.cases import CASES
from benchmarks.calculated.process import Failure, price_of
from tests.offline import ROOT


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calculated", description=__doc__)
    parser.epilog = f"Cases: {', '.join(CASES)}."
    parser.add_argument("words", nargs="*", metavar="CASE | key=value", help="no case means all; keys go to each")
    parser.add_argument("--out", type=Path, default=ROOT / "runs/calculated", help="for the tables and the listings")
    parser.add_argument("--ranks", type=int, metavar="N", help="price each case as the first of so many ranks")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check-prices", action="store_true", help=f"fail if ours have risen above {gate.FILE.name}")
    action.add_argument("--write-prices", action="store_true", help=f"keep ours in {gate.FILE.name}")
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    chosen = [word for word in options.words if "=" not in word] or list(CASES)
    if unknown := set(chosen) - set(CASES):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    if options.ranks is not None and options.ranks < 1:
        parser.error(f"--ranks must be at least 1, not {options.ranks}")
    changes = [*overrides, f"--ranks={options.ranks}"] if options.ranks else overrides
    if options.write_prices and changes:
        parser.error("--write-prices takes no key=value or --ranks, because the test prices each case as it stands")

    options.out.mkdir(parents=True, exist_ok=True)
    prices = {}
    for name in chosen:
        listing = options.out / f"{name}.md"
        try:
            prices[name] = price_of(name, overrides, options.ranks)
        except Failure as failure:
            listing.write_text(str(failure))
            print(f"{name}: FAILED, see {listing}: {failure.cause}", flush=True)
            continue
        listing.write_text(report.listing(" ".join([name, *changes]), prices[name]))
        print(f"{name}: {prices[name].one_pass.ms():.1f} ms a pass, calculated", flush=True)
        if options.write_prices and CASES[name].is_ours:
            gate.write(name, prices[name])

    tables = report.tables(prices)
    if changes:
        tables = f"With {' '.join(changes)}.\n\n{tables}"
    (options.out / "table.md").write_text(tables)
    print(f"\n{tables}\nThese tables, and each case's calculated kernels, are in {options.out}")
    if options.check_prices:
        gate.check({name: price for name, price in prices.items() if CASES[name].is_ours})
    sys.exit(prices.keys() != set(chosen))


if __name__ == "__main__":
    main()
