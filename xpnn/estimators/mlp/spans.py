"""The stretches of a column that training knew, with the voids between them left out.

A typo or a marker widens a column's range, but says nothing of the values on the way to it.
"""

import numpy as np

from xpnn.estimators.mlp.sketch import Sketch
from xpnn.estimators.mlp.tails import JUMP, MARGIN

# Near a far run of values is within its width; but within these shares of its distance.
_NEAR = 0.1, 0.5


def with_voids(
    sketch: Sketch, median: np.ndarray, spread: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """The columns that may have more than one span."""
    ends = sketch.ends
    is_clipped = (ends[0] < bounds[0]) | (ends[1] > bounds[1])
    long = np.flatnonzero(np.abs(ends - median).max(axis=0) > JUMP * spread)
    if not len(long):
        return np.flatnonzero(is_clipped)
    sketch = sketch.take(long)
    distances = np.abs(sketch.values - sketch.each(median[long]))
    distances = np.maximum(distances, sketch.each(spread[long]))
    jumps = np.append(1, distances[1:] / distances[:-1])
    jumps[sketch.starts] = 1
    is_jump = (jumps > JUMP) | (jumps < 1 / JUMP)
    return np.union1d(np.flatnonzero(is_clipped), long[sketch.columns[is_jump]])


def spans_of(values: np.ndarray, median: float, spread: float, bounds: np.ndarray) -> np.ndarray:
    """The start and the end of each span of one column, in rising order."""
    below = _edges(-values[::-1], -median, spread, -bounds[0])
    return np.append(-below[::-1], _edges(values, median, spread, bounds[1]))


def _edges(values: np.ndarray, median: float, spread: float, bound: float) -> np.ndarray:
    """From the median upward."""
    values = np.append(median, values[values > median])
    distances = np.maximum(values - median, spread)
    crosses_bound = (values[:-1] <= bound) & (values[1:] > bound)
    lasts = np.flatnonzero((distances[1:] > JUMP * distances[:-1]) | crosses_bound)
    firsts = lasts + 1
    widths = values[np.append(lasts, -1)[1:]] - values[firsts]
    near = np.clip(widths, *np.outer(_NEAR, distances[firsts]))
    starts = values[lasts] + np.maximum(distances[lasts], MARGIN * spread)
    starts = np.where(crosses_bound[lasts], np.minimum(starts, bound), starts)
    voids = np.column_stack([starts, values[firsts] - near])
    voids, top = voids[voids[:, 0] < voids[:, 1]], bound
    if len(voids) or values[-1] > bound:
        top = values[-1] + np.clip(widths[-1], *np.multiply(_NEAR, distances[-1]))
    return np.append(voids, top)
