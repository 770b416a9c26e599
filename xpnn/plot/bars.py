"""Bar charts: of the benchmark, and of what a model depends on."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from xpnn.checks import whole_number
from xpnn.plot.common import axes_or_new, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def feature_importances(model: Any, top: int = 20, *, ax: "Axes | None" = None) -> "Axes":
    """A bar for each of the `top` columns by a fitted estimator's `feature_importances_`."""
    shares = np.asarray(model.feature_importances_)
    names = getattr(model, "feature_names_in_", [f"x{place}" for place in range(len(shares))])
    shown = np.argsort(-shares, kind="stable")[: whole_number("top", top)]
    ax = axes_or_new(ax, (7, 1 + 0.25 * len(shown)))
    bars = ax.barh(range(len(shown)), shares[shown])
    ax.bar_label(bars, fmt="%.3f", padding=3, size="small")
    ax.set_yticks(range(len(shown)), [literal(names[place]) for place in shown])
    ax.set(xlabel="importance", ylim=(len(shown) - 0.4, -0.6))
    ax.margins(x=0.1)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def benchmark(
    results: Mapping[str, Any] | str | os.PathLike[str], *, ax: "Axes | None" = None
) -> "Axes":
    """A bar for each contender's speed, as a share of the fastest's on that workload.

    `results` is what `python -m xpnn.bench --json` prints: a file of it, or the parsed object.
    """
    document = results if isinstance(results, Mapping) else json.loads(Path(results).read_bytes())
    if not isinstance(document, Mapping) or not (reports := document.get("reports")):
        raise ValueError("these are not the results of `python -m xpnn.bench --json`: no reports")
    ax = axes_or_new(ax, (7, 1 + 0.24 * sum(len(report["results"]) + 1 for report in reports)))
    ticks: dict[int, str] = {}
    place = 0
    for report in reports:
        ax.text(0.01, place, literal(report["workload"]["name"]), weight="bold", va="center")
        rows = sorted(report["results"], key=lambda row: row["step_seconds"] or float("inf"))
        for row in rows:
            place += 1
            ticks[place] = literal(f"{row['contender']} ({row['device']})")
            seconds = row["step_seconds"]
            share = rows[0]["step_seconds"] / seconds if seconds else 0
            bar = ax.barh(place, share, color="C0" if row["contender"] == "xpnn" else "0.7")
            ax.bar_label(bar, [_caption(row)], padding=3, size="small")
        place += 1
    ax.set_yticks(list(ticks), list(ticks.values()))
    ax.set_xticks([0, 0.25, 0.5, 0.75, 1])
    ax.set(xlim=(0, 1.2), ylim=(place - 0.3, -0.7))
    ax.set_xlabel("speed as a share of the fastest, with the time of a training step")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _caption(row: Mapping[str, Any]) -> str:
    if row["step_seconds"] is None:
        return "failed"
    return f"{row['step_seconds'] * 1e6:,.1f} µs" + (", diverged" if row["loss"] is None else "")
