"""Learning curves."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from xpnn.checks import named
from xpnn.plot.common import axes_or_new, literal, numbers
from xpnn.training.history import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def learning_curves(runs: Any, *, metric: str = "loss", ax: "Axes | None" = None) -> "Axes":
    """`metric` by epoch, with validation dashed. A loss that spans decades gets a log scale.

    A run is a `History`, an estimator with `loss_curve_`, or a list of numbers. Give one run, or a
    mapping from names to runs.
    """
    is_single = not isinstance(runs, Mapping)
    curves = {
        name: _curves_of(run, metric)
        for name, run in ({"training": runs} if is_single else runs).items()
    }
    if not curves:
        raise ValueError("there are no runs to draw")
    ax = axes_or_new(ax)
    for name, pair in curves.items():
        colour = None
        labels = name, "validation" if is_single else f"{name}, validation"
        for curve, label, dashes in zip(pair, labels, ("-", "--"), strict=False):
            epochs, style = np.arange(1, len(curve) + 1), ("." if len(curve) < 20 else "") + dashes
            (line,) = ax.plot(epochs, curve, style, color=colour, label=literal(label))
            colour = line.get_color()
    drawn = np.concatenate([curve for pair in curves.values() for curve in pair])
    drawn = drawn[np.isfinite(drawn)]
    if metric == "loss" and len(drawn) and 0 < 30 * drawn.min() < drawn.max():
        ax.set_yscale("log")
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="epoch", ylabel=literal(metric))
    ax.legend()
    return ax


def _curves_of(run: Any, metric: str) -> list[np.ndarray]:
    """The training curve, and then the validation curve if there is one."""
    found: list[Any]
    if isinstance(run, History):
        found = [named("metric", metric, run.curves), run.curves.get(f"val_{metric}")]
    elif hasattr(run, "fit"):
        if metric != "loss" or not hasattr(run, "loss_curve_"):
            raise ValueError(
                f"this {type(run).__name__} keeps no {metric} curve; pass the History that a "
                "network's fit returns, or an estimator that has a loss_curve_"
            )
        found = [run.loss_curve_]
    else:
        found = [run]
    curves = [numbers(curve, "a curve") for curve in found if curve is not None]
    if not curves or curves[0].ndim != 1:
        raise ValueError(f"a curve must have one number an epoch, not shape {np.shape(found[0])}")
    return curves
