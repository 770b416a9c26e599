"""What a model predicts, over its data. A model is a function or anything with `predict`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from xpnn.checks import whole_number
from xpnn.losses import resolve_loss
from xpnn.network import Network
from xpnn.plot.common import axes_or_new, literal, per_sample, table, values

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKERS = "os^Dv"


def fit(model: Any, x: Any, y: Any, *, ax: "Axes | None" = None) -> "Axes":
    """The curve of a model of one feature, or of each in a mapping from names, over the points."""
    inputs, targets = table(x, "x", 1), table(y, "y", 1)
    if len(inputs) != len(targets):
        raise ValueError(f"x has {len(inputs)} rows, but y has {len(targets)}")
    grid = _span(inputs, margin=0, count=400)[:, None]
    models = model if isinstance(model, Mapping) else {"fit": model}
    curves = {name: table(_predict(m, grid, x), "the prediction", 1) for name, m in models.items()}
    ax = axes_or_new(ax)
    size, alpha = (3, 0.25) if len(inputs) > 1000 else (14, 0.7)
    ax.scatter(inputs, targets, size, "0.5", alpha=alpha, linewidths=0, rasterized=size == 3)
    for name, curve in curves.items():
        ax.plot(grid, curve, label=literal(name))
    ax.set(xlabel=_names(x, ["x"])[0], ylabel=_names(y, ["y"])[0])
    if isinstance(model, Mapping):
        ax.legend(loc="best" if len(inputs) <= 1000 else "upper left")  # "best" is slow on many
    return ax


def decision_boundary(
    model: Any,
    x: Any,
    y: Any,
    *,
    threshold: float | None = None,
    resolution: int = 300,
    ax: "Axes | None" = None,
) -> "Axes":
    """The class that a model of two features gives each place, under the points.

    It may predict labels, a score a class, or one score. That one is cut at `threshold`: by default
    0 for a network's logit, and otherwise halfway between the two labels.
    """
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap

    points = table(x, "x", 2)
    labels = per_sample(y, "y", len(points))
    count = whole_number("resolution", resolution, least=2)
    across, up = np.meshgrid(*(_span(column, margin=0.15, count=count) for column in points.T))
    output = _predict(model, np.column_stack([across.ravel(), up.ravel()]), x)
    predicted = per_sample(output, "the prediction", across.size)
    classes = np.unique(labels)
    if threshold is not None or _is_score(predicted, classes):
        if len(classes) != 2 or output.size != across.size:
            raise ValueError("a threshold needs one score a sample, and two classes in y")
        cut = _default_threshold(model, classes) if threshold is None else threshold
        predicted = classes[(predicted > cut).astype(int)]
    elif output.size > across.size and not np.isin(classes, range(output[0].size)).all():
        if len(classes) != output[0].size:
            raise ValueError(f"y has {len(classes)} classes, but there are {output[0].size} scores")
        predicted = classes[predicted]
    classes = np.union1d(classes, predicted)

    ax = axes_or_new(ax)
    spread = np.linspace(0, 1, len(classes))
    colours = colormaps["turbo"](spread) if len(classes) > 10 else colormaps["tab10"](range(10))
    ax.imshow(
        np.searchsorted(classes, predicted).reshape(across.shape),
        ListedColormap(colours),
        vmin=-0.5,
        vmax=len(colours) - 0.5,
        extent=(across.min(), across.max(), up.min(), up.max()),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
        alpha=0.25,
    )
    for place, label in enumerate(classes):
        style = {"color": colours[place], "marker": _MARKERS[place % len(_MARKERS)]}
        ax.scatter(*points[labels == label].T, edgecolors="white", label=literal(label), **style)
    ax.set(**dict(zip(("xlabel", "ylabel"), _names(x, ["x1", "x2"]), strict=True)))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _is_score(predicted: np.ndarray, classes: np.ndarray) -> bool:
    if predicted.dtype.kind != "f":
        return False
    is_label = np.isin(predicted, classes) if classes.dtype.kind in "biuf" else False
    return not np.all(is_label | (predicted == predicted.round()))


def _default_threshold(model: Any, classes: np.ndarray) -> float:
    if isinstance(model, Network) and model.loss is not None:
        is_binary = resolve_loss(model.loss).name == "binary_cross_entropy"
        if is_binary and getattr(model.layers[-1], "name", None) != "sigmoid":
            return 0.0
    return float(classes.mean()) if classes.dtype.kind in "biuf" else 0.5


def _span(column: np.ndarray, margin: float, count: int) -> np.ndarray:
    if not len(finite := column[np.isfinite(column)]):
        raise ValueError("x has no finite values")
    low, high = finite.min(), finite.max()
    room = margin * (high - low) if high > low else 0.5
    return np.linspace(low - room, high + room, count)


def _predict(model: Any, grid: np.ndarray, x: Any) -> np.ndarray:
    """A model that was fitted on a DataFrame is given one."""
    is_frame = hasattr(x, "columns") and hasattr(model, "feature_names_in_")
    inputs = type(x)(dict(zip(x.columns, grid.T, strict=True))) if is_frame else grid
    return values(getattr(model, "predict", model)(inputs))


def _names(data: Any, defaults: list[str]) -> list[str]:
    name = getattr(data, "name", None)
    columns = getattr(data, "columns", defaults if name is None else [name])
    return [literal(column) for column in columns]
