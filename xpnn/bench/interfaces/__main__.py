"""`python -m xpnn.bench.interfaces`: time the cases and print a line for each."""

import argparse
import fnmatch
import json
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from xpnn.backend.threads import thread_limit
from xpnn.bench.arguments import _count, add_shortcuts
from xpnn.bench.interfaces.duel import Duels, Outcome
from xpnn.bench.interfaces.table import CASES
from xpnn.datasets import DATA_VARIABLE

LEGEND = (
    "Times are of one call, the median of the rounds.\n"
    "ratio: the fastest peer's time over xpnn's.\n"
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
    add_shortcuts(parser, sorted({one.name for case in CASES.values() for one in case.rivals}))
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
        verdict = f"skipped: {outcome.skipped}" if outcome.skipped else "compiled"
        verdict = f"failed: {outcome.error}" if outcome.error else verdict
        return f"{outcome.case:<22} {verdict}"
    ours, theirs = outcome.sides["xpnn"], outcome.sides["peer"]
    times = _duration(ours.seconds), outcome.peer, _duration(theirs.seconds)
    figures = f"{outcome.ratio:.2f}x", f"{ours.score:.3f} {theirs.score:.3f}"
    without = f" (without {', '.join(outcome.left_out)})" if outcome.left_out else ""
    return _LINE.format(outcome.case, *times, *figures, outcome.description + without)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if any case failed."""
    arguments = _parse(argv)
    machine, threads = platform.machine(), thread_limit()
    rounds = 0 if arguments.warm_caches else arguments.rounds
    if rounds and not arguments.json:
        print(f"{machine}, {threads} threads\n{LEGEND}\n")
        print(_LINE.format("case", "xpnn", "peer", "time", "ratio", "score", ""), flush=True)
    outcomes, packages = [], ["xpnn", "numpy"]
    with closing(Duels(rounds, arguments.data, arguments.without)) as duels:
        for case in map(CASES.__getitem__, arguments.cases):
            outcomes.append(outcome := duels.run(case))
            packages += [one.package for one in case.rivals if one.name in outcome.rivals]
            if not arguments.json:
                print(format_outcome(outcome), flush=True)
    if arguments.json:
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
