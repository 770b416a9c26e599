"""`python -m xpnn.bench.interfaces`: time the cases and print a line for each."""

import argparse
import fnmatch
import json
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from xpnn.backend.threads import thread_limit
from xpnn.bench.arguments import _count
from xpnn.bench.interfaces.duel import Outcome, duel
from xpnn.bench.interfaces.table import CASES
from xpnn.datasets import DATA_VARIABLE

LEGEND = (
    "Times are of one call, the median of the rounds. ratio: the peer's time over xpnn's.\n"
    "score: accuracy or R2 on test rows, or for a bare Network the loss; xpnn's, then the peer's."
)
_LINE = "{:<22} {:>9}  {:<13} {:>9} {:>7}  {:<13}  {}"


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m xpnn.bench --interfaces",
        description="Time whole calls in xpnn and in a peer.",
        epilog=f"The cases: {', '.join(CASES)}",
    )
    parser.add_argument("cases", nargs="*", help="names, or patterns such as 'fit-*' (all)")
    parser.add_argument("--rounds", type=_count, default=5, help="timed turns each (5)")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get(DATA_VARIABLE) or None,
        help=f"holds mnist/, california_housing.csv, adult.data and adult.test (${DATA_VARIABLE})",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    arguments = parser.parse_args(argv)
    found = {pattern: fnmatch.filter(CASES, pattern) for pattern in arguments.cases or ["*"]}
    for pattern in (pattern for pattern, names in found.items() if not names):
        parser.error(f"no case matches {pattern!r}; choose from {', '.join(CASES)}")
    arguments.cases = list(dict.fromkeys(name for names in found.values() for name in names))
    return arguments


def _duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def format_outcome(outcome: Outcome) -> str:
    if outcome.ratio is None:
        verdict = f"failed: {outcome.error}" if outcome.error else f"skipped: {outcome.skipped}"
        return f"{outcome.case:<22} {verdict}"
    ours, theirs = outcome.sides["xpnn"], outcome.sides["peer"]
    times = _duration(ours.seconds), outcome.peer, _duration(theirs.seconds)
    figures = f"{outcome.ratio:.2f}x", f"{ours.score:.3f} {theirs.score:.3f}"
    return _LINE.format(outcome.case, *times, *figures, outcome.description)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if any case failed."""
    arguments = _parse(argv)
    machine, threads = platform.machine(), thread_limit()
    if not arguments.json:
        print(f"{machine}, {threads} threads\n{LEGEND}\n")
        print(_LINE.format("case", "xpnn", "peer", "time", "ratio", "score", ""), flush=True)
    outcomes = []
    for name in arguments.cases:
        outcomes.append(duel(CASES[name], arguments.rounds, arguments.data))
        if not arguments.json:
            print(format_outcome(outcomes[-1]), flush=True)
    if arguments.json:
        packages = ["xpnn", "numpy", *(outcome.peer for outcome in outcomes if outcome.sides)]
        document = {
            "machine": machine,
            "threads": threads,
            "versions": {package: version(package) for package in packages},
            "cases": [asdict(outcome) for outcome in outcomes],
        }
        print(json.dumps(document, indent=2))
    return int(any(outcome.error for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
