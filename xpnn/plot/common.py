"""What the plots share. matplotlib is imported on first use, so that `import xpnn` stays quick."""

from typing import TYPE_CHECKING, Any

import numpy as np

from xpnn.backend.arrays import as_real_array, is_torch_tensor, to_host

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_or_new(ax: "Axes | None", size: tuple[float, float] | None = None) -> "Axes":
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        error.add_note("xpnn.plot needs matplotlib: pip install 'xpnn[plot]'")
        raise
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def literal(label: object) -> str:
    """A label that shows as it is written, even in a legend that the user makes later."""
    from matplotlib import rcParams

    text = str(label).replace("$", r"\$") if rcParams["text.parse_math"] else str(label)
    # A legend leaves out a label that starts with an underscore; a space of no width hides it.
    return "\u200b" + text if text.startswith("_") else text


def values(data: Any) -> np.ndarray:
    """Numbers or names, in NumPy."""
    return np.asarray(to_host(as_real_array(data, "a tensor") if is_torch_tensor(data) else data))


def numbers(data: Any, name: str) -> np.ndarray:
    return values(as_real_array(data, name))


def table(data: Any, name: str, columns: int) -> np.ndarray:
    array = numbers(data, name)
    if array.ndim == 0 or array.size == 0 or array.size != len(array) * columns:
        raise ValueError(f"{name} must have shape (n, {columns}), not {array.shape}")
    return array.reshape(len(array), columns).astype(np.float64)


def per_sample(data: Any, name: str, count: int) -> np.ndarray:
    """One entry a sample: a label as it is, or the place of the largest in a row of several."""
    array = values(data)
    if array.ndim == 0 or len(array) != count:
        raise ValueError(f"{name} must have {count} rows, one a sample, not shape {array.shape}")
    rows = array.reshape(count, -1)
    return rows[:, 0] if rows.shape[1] == 1 else rows.argmax(axis=1)
