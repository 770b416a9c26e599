"""Pictures that are grids of pixels."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from xpnn.checks import whole_number
from xpnn.plot.common import axes_or_new, literal, numbers, per_sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PITCH_ACROSS, _PITCH_DOWN = 1.15, 1.5  # in images; the room below each is for its caption


def image_predictions(
    images: Any,
    predictions: Any,
    labels: Any = None,
    *,
    class_names: Sequence[str] | None = None,
    count: int = 32,
    columns: int = 8,
    ax: "Axes | None" = None,
) -> "Axes":
    """The first `count` images, each over its prediction. A mistake is red, and gives the truth.

    Images are square ones as flat rows, (n, height, width), or (n, 1 or 3, height, width).
    Predictions and labels are classes, or rows with a score a class.
    """
    pixels = numbers(images, "images")
    pictures = _pictures(pixels, whole_number("count", count))
    guesses = per_sample(predictions, "predictions", len(pixels))[: len(pictures)]
    truths = guesses if labels is None else per_sample(labels, "labels", len(pixels))
    captions = [
        _name(guess, class_names) + ("" if guess == truth else f"\nnot {_name(truth, class_names)}")
        for guess, truth in zip(guesses, truths, strict=False)
    ]
    columns = min(whole_number("columns", columns), len(pictures))
    width, height = columns * _PITCH_ACROSS, math.ceil(len(pictures) / columns) * _PITCH_DOWN
    ax = axes_or_new(ax, (0.8 * width + 0.2, 0.8 * height + 0.4))
    across, down = np.array(pictures.shape[2:0:-1]) / max(pictures.shape[1:3]) / 2
    for place, (picture, caption) in enumerate(zip(pictures, captions, strict=True)):
        row, column = divmod(place, columns)
        x, y = (column + 0.5) * _PITCH_ACROSS, row * _PITCH_DOWN + 0.5
        extent = x - across, x + across, y + down, y - down
        ax.imshow(picture, "gray", vmin=0, vmax=1, extent=extent, interpolation="nearest")
        colour = None if guesses[place] == truths[place] else "tab:red"
        ax.text(x, y + down + 0.05, caption, color=colour, ha="center", va="top", size="small")
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()
    return ax


def _pictures(pixels: np.ndarray, count: int) -> np.ndarray:
    """The first few, from 0 to 1, with any colour channels last."""
    shape = pixels.shape[1:]
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        shape = (math.isqrt(shape[0]),) * 2
    if not pixels.size or not (len(shape) == 2 or (len(shape) == 3 and shape[0] in (1, 3))):
        hint = "; these look channels-last" if len(shape) == 3 and shape[2] in (1, 3) else ""
        raise ValueError(
            "images must be square ones as flat rows, (n, height, width) or "
            f"(n, 1 or 3, height, width), not {pixels.shape}{hint}"
        )
    pictures = pixels[:count].astype(np.float64).reshape(-1, *shape)
    pictures = np.moveaxis(pictures, 1, 3) if len(shape) == 3 else pictures
    low, high = np.nanmin(pictures), np.nanmax(pictures)
    return (pictures - low) / (high - low or 1)


def _name(label: Any, class_names: Sequence[str] | None) -> str:
    if class_names is None:
        return literal(label)
    if label not in range(len(class_names)):
        raise ValueError(f"there are {len(class_names)} class_names, and none for class {label}")
    return literal(class_names[int(label)])


def u_matrix(som: Any, x: Any = None, labels: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """A self-organising map's U-matrix, in which dark ridges part the clusters.

    Given samples and their labels, each unit shows the commonest label among those that it wins.
    """
    if (x is None) != (labels is None):
        raise ValueError("x and labels go together: give both or neither")
    heights, commonest = som.u_matrix(), {}
    if x is not None:
        winners = numbers(som.predict(x), "the winners")
        labels = per_sample(labels, "labels", len(winners))
        for unit in np.unique(winners):
            names, counts = np.unique(labels[winners == unit], return_counts=True)
            commonest[divmod(unit, heights.shape[1])] = names[counts.argmax()]
    ax = axes_or_new(ax)
    image = ax.imshow(heights, "bone_r", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="mean distance to neighbours")
    dark = heights.min() + 0.45 * np.ptp(heights)
    for (row, col), label in commonest.items():
        colour = "white" if heights[row, col] > dark else "black"
        ax.text(col, row, literal(label), color=colour, ha="center", va="center", size="small")
    ax.locator_params(integer=True)
    ax.set(xlabel="column", ylabel="row")
    return ax
