"""The command line, and the loop over tables."""

import argparse
import json
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean

from threadpoolctl import threadpool_limits

from xpnn.backend.threads import thread_limit
from xpnn.bench.arguments import _count as count
from xpnn.bench.tables import report
from xpnn.bench.tables.contenders import PEERS, Entry, tabular
from xpnn.bench.tables.folder import Table, read_table, table_files
from xpnn.bench.tables.scores import measure
from xpnn.estimators.tabular.recipes import EFFORTS

_SMALL_TABLE, _SPLITS_OF_A_SMALL_TABLE = 3000, 3
_WARM_UP_ROWS = 300


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m xpnn.bench --tables",
        description="Fit each library with its defaults on three quarters of each table's rows, "
        "and score it on the rest.",
    )
    parser.add_argument("folder", type=Path, help="of CSV files, each with its target last")
    parser.add_argument("--only", nargs="+", metavar="TABLE", help="(all)")
    parser.add_argument(
        "--efforts", nargs="+", choices=EFFORTS, default=["default"], help="(default)"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="(all that are installed)")
    parser.add_argument("--splits", type=count, metavar="N", help="(1; 3 under 3,000 rows)")
    parser.add_argument("--threads", type=count, metavar="N", help="for every library (all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    options = parser.parse_args(argv)
    if not (files := table_files(options.folder)):
        parser.error(f"{options.folder} holds no .csv or .csv.gz file")
    for name in set(options.only or ()) - set(files):
        parser.error(f"there is no table {name}, only {', '.join(files)}")
    options.files = {name: files[name] for name in options.only or files}
    for name in options.peers or ():
        if not PEERS[name].is_installed:
            parser.error(f"{name} needs: pip install {PEERS[name].package}")
    if options.peers is None:
        options.peers = [name for name, peer in PEERS.items() if peer.is_installed]
    if (options.threads or 1) > thread_limit():
        parser.error(f"--threads can be at most {thread_limit()} here")
    options.threads = options.threads or thread_limit()
    return options


def _race(table: Table, options: argparse.Namespace) -> report.Result:
    """Prints each contender's line as it finishes. The first is the baseline."""
    usual = _SPLITS_OF_A_SMALL_TABLE if len(table.y) < _SMALL_TABLE else 1
    splits = [table.split(seed) for seed in range(options.splits or usual)]
    entries: dict[str, Callable[[int], Entry]] = {
        name: partial(lambda peer, seed: peer.enter(table, options.threads), PEERS[name])
        for name in options.peers
    }
    entries |= {f"xpnn-{effort}": partial(tabular, effort, table) for effort in options.efforts}
    kind = "regression" if table.is_regression else f"{table.y.max() + 1} classes"
    columns = f"{table.x.shape[1]} columns, {len(table.categorical)} categorical"
    print(f"{table.name}: {len(table.y):,} rows, {columns}; {kind}")
    # So that kernels are compiled or loaded before the clock starts.
    x, y = splits[0].x[:_WARM_UP_ROWS], splits[0].y[:_WARM_UP_ROWS]
    tabular("fast" if options.efforts == ["fast"] else "default", table, 0).model.fit(x, y)
    scores: dict[str, dict[str, float]] = {}
    for name, enter in entries.items():
        each = [measure(enter(seed), one, table.is_regression) for seed, one in enumerate(splits)]
        scores[name] = {key: fmean(one[key] for one in each) for key in each[0]}
        print(report.format_line(name, scores[name], next(iter(scores.values()))), flush=True)
    return report.Result(table.name, not table.categorical, scores)


def main(argv: Sequence[str]) -> int:
    options = _parse(argv)
    versions = {
        name: version(name) for name in ("xpnn", *(PEERS[p].package for p in options.peers))
    }
    print(f"{options.threads} threads;", ", ".join(" ".join(pair) for pair in versions.items()))
    print(report.LEGEND, report.HEADING, sep="\n\n")
    with threadpool_limits(options.threads), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*training never saw")
        results = [_race(read_table(*file), options) for file in options.files.items()]
    baseline, *others = results[0].scores
    summaries = {name: report.summarise(results, name, baseline) for name in others}
    if summaries:
        print(f"\n{report.format_summary(summaries, baseline, len(results))}")
    if options.json:
        tables = [result._asdict() for result in results]
        document = {"threads": options.threads, "versions": versions, "baseline": baseline}
        document |= {"tables": tables, "shares": summaries}
        options.json.write_text(json.dumps(document, indent=2), "utf-8")
    return 0
