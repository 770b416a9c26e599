"""The figures of each table, and their geometric means as shares of a baseline's."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

LEGEND = (
    "loss: log loss or RMSE. error: error rate or mean absolute error. row: one, from a dict.\n"
    "cover: by 90% intervals, of all test rows and of the worst fifth by predicted value."
)
HEADING = f"  {'':14}{'loss':>10}{'share':>7}{'error':>10}{'AUC':>8}{'fit, s':>8}{'share':>7}"
HEADING += f"{'row, us':>9}{'cover':>7}{'fifth':>7}"

_SHARES = {
    "loss": "loss",
    "worst_loss": "worst",
    "auc_shortfall": "1-AUC",
    "error_rate": "errors",
    "absolute_error": "MAE",
    "seconds": "time",
    "seconds_if_numeric": "numeric",
    "seconds_if_mixed": "mixed",
}


class Result(NamedTuple):
    table: str
    is_numeric: bool
    scores: dict[str, dict[str, float]]
    """By contender: the means over the splits."""


def _cell(value: float | None, width: int, form: str) -> str:
    return ("" if value is None else format(value, form)).rjust(width)


def format_line(name: str, own: dict[str, float], baseline: dict[str, float]) -> str:
    cells = (
        (own["loss"], 10, ".5g"),
        (own["loss"] / baseline["loss"] if baseline["loss"] else None, 7, ".3f"),
        (own.get("error_rate", own.get("absolute_error")), 10, ".4g"),
        (own.get("auc"), 8, ".4f"),
        (own["seconds"], 8, ".2f"),
        (own["seconds"] / baseline["seconds"], 7, ".2f"),
        (own["row_seconds"] * 1e6 if "row_seconds" in own else None, 9, ".0f"),
        (own.get("coverage"), 7, ".3f"),
        (own.get("worst_fifth"), 7, ".3f"),
    )
    return f"  {name:14}{''.join(_cell(*cell) for cell in cells)}".rstrip()


def summarise(results: Sequence[Result], name: str, baseline: str) -> dict[str, float]:
    """Lower is better in each share. Each leaves out the tables on which either scores zero."""
    shares: dict[str, list[float]] = {}
    for result in results:
        own, other = (
            scores
            | {"seconds_if_numeric" if result.is_numeric else "seconds_if_mixed": scores["seconds"]}
            | ({"auc_shortfall": 1 - scores["auc"]} if "auc" in scores else {})
            for scores in (result.scores[name], result.scores[baseline])
        )
        for key in _SHARES:
            if own.get(key) and other.get(key):
                shares.setdefault(key, []).append(own[key] / other[key])
    losses = shares.get("loss", [1])
    counts = {"wins": sum(share < 1 for share in losses), "worst_loss": max(losses)}
    return {key: geometric_mean(values) for key, values in shares.items()} | counts


def format_summary(summaries: dict[str, dict[str, float]], baseline: str, tables: int) -> str:
    lines = [
        f"Geometric means over {tables} tables, as shares of {baseline}'s. The time is also given "
        "for all-numeric and mixed tables apart.",
        f"  {'':14}{'wins':>6}{''.join(title.rjust(9) for title in _SHARES.values())}",
    ]
    for name, summary in summaries.items():
        cells = "".join(_cell(summary.get(key), 9, ".3f") for key in _SHARES)
        lines.append(f"  {name:14}{summary['wins']:6}{cells}".rstrip())
    return "\n".join(lines)
