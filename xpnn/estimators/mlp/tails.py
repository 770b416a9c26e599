"""Bending the line of a column whose far values would flatten the rest of it.

The bulk of the column keeps a straight piece of its own. Outside it, gaps and tails are drawn in
by flatter pieces, which still rise, so that no two values meet.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from xpnn.estimators.mlp.sketch import Sketch

NORMAL_DECILE = 1.645  # nine in ten normal values lie within this many deviations
MARGIN = 4
"""In spreads: how far a bound lies past the training values, at least."""

# A column is bent if it reaches this many of its bulk's spreads, or its own is this many.
_FARTHEST, FLATTEST = 100, 5
# A few rows lie close together by chance, as in an image's border or a word's counts. So the bulk
# needs this many rows. Where most rows are zero it needs this share of all too, unless it has
# MANY_ROWS or the column reaches _WILD spreads. A reach of _MERGING would leave float32 too few
# digits for it, and is bent whatever the rows.
_ROWS_TO_JUDGE, _SHARE_TO_JUDGE, MANY_ROWS = 10, 0.04, 100
_WILD, _MERGING = 500, 1e5

JUMP = 5  # a value this many times as far out as the one before it lies across a gap
# These are in spreads. A side that trails off past _LONG is bent at _KNEE. Its pieces share a rise
# of _TAIL by their widths, so that a target in proportion to it stays easy to learn; but each
# rises by _STEP at least.
_LONG, _KNEE, _TAIL, _STEP = 8, 3, 30, 2
# A piece that holds no values rises by these, since a network tells far markers apart less readily;
# but by _STEP on the way to a piece that is filled, which then stays nearly in proportion.
_FIRST_GAP, _LATER_GAP = 0.5, 6
_DECADE, _MOST_KNOTS = 10, 8
_FEW_POINTS = 20  # among so few, the markers may outnumber the other values


class Line(NamedTuple):
    knots: np.ndarray
    slopes: np.ndarray
    """In spreads for each raw unit."""
    spread: float
    """Of the bulk, whose slope is its inverse."""
    inside: float
    """The median of the bulk."""
    share: float
    """Of the rows, in the bulk."""


def is_rounding(distance: Any, centre: Any, dtype: Any) -> Any:
    """Whether rounding alone could have made it. A step between whole numbers is always meant."""
    return (distance <= 4 * np.finfo(dtype).eps * np.abs(centre)) & (distance < 0.5)


def may_be_flat(sketch: Sketch, median: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """A quick look at all the columns, which errs toward yes."""
    reach = np.abs(sketch.ends - median).max(axis=0)
    half = np.minimum.reduceat(_half_widths(sketch), sketch.starts)
    gaps = np.diff(sketch.values, prepend=0)
    gaps[sketch.starts] = 0
    is_parted = np.maximum.reduceat(gaps, sketch.starts) > (JUMP - 1) * half / 2
    of_points = np.where(is_parted, half / 3, np.inf)
    narrowest = np.minimum(of_points, _bulk_spread(sketch, median, reach))
    enough = _enough_rows(sketch, median)
    return (sketch.counts > 2) & _is_flat(sketch, narrowest, spread, reach, *enough)


def _enough_rows(sketch: Sketch, median: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many rows a bulk needs: always, and unless its column is wild."""
    rows = sketch.total()
    of_sparse = np.minimum(_SHARE_TO_JUDGE * rows, MANY_ROWS)
    return np.clip(rows / 4, 3, _ROWS_TO_JUDGE), np.where(median == 0, of_sparse, 0)


def _bulk_spread(sketch: Sketch, median: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """By the ninth decile; but in a long column that may lie in the tail, so there by the fifth."""
    distances = sketch.distances(median)
    usual, inner = distances.quantile(0.9) / NORMAL_DECILE, 3 * distances.quantile(0.5)
    return np.where(reach > 2 * _FARTHEST * inner, np.minimum(usual, inner), usual)


def _is_flat(
    bulk: Sketch,
    spread: np.ndarray,
    plain: np.ndarray,
    reach: np.ndarray,
    least_rows: np.ndarray,
    usual_rows: np.ndarray,
) -> np.ndarray:
    """Whether a `plain` spread flattens a bulk with this one."""
    off_mode = bulk.total() - np.maximum.reduceat(bulk.weights, bulk.starts)
    is_known = (off_mode >= least_rows) & ((off_mode >= usual_rows) | (reach > _WILD * spread))
    is_flat = (reach > _FARTHEST * spread) | (plain > FLATTEST * spread)
    return (is_known & is_flat) | (reach > _MERGING * spread)


def _half_widths(sketch: Sketch) -> np.ndarray:
    """How far half of a column's points stretch from each one. A marker is only one point.

    Among few points, two common ones that lie far closer than any half count as one.
    """
    values, counts = sketch.values, sketch.counts
    lasts = np.arange(len(values)) + sketch.each(np.maximum((counts - 1) // 2, 1))
    fits = lasts < sketch.each(sketch.starts + counts)
    widths = np.where(fits, values.take(lasts, mode="clip") - values, np.inf)
    is_few = (counts > 4) & (counts <= _FEW_POINTS)
    if is_few.any():
        close = np.where(is_few, np.minimum.reduceat(widths, sketch.starts) / _FARTHEST, 0)
        steps, is_common = np.diff(values), sketch.weights >= _ROWS_TO_JUDGE
        is_pair = (steps < sketch.each(close)[:-1]) & is_common[:-1] & is_common[1:]
        is_pair[sketch.starts[1:] - 1] = False
        pairs = np.flatnonzero(is_pair)
        pairs = pairs[~is_rounding(steps[pairs], values[pairs], np.float32)]
        widths[pairs] = steps[pairs]
    return widths


def _near_points(column: Sketch) -> Sketch:
    """The densest half of the points, and all that no gap parts from it."""
    values, widths = column.values, _half_widths(column)
    first = np.argmin(widths)
    distances = np.abs(values - (values[first] + widths[first] / 2))
    outward = np.maximum(np.sort(distances), widths[first] / 2)
    last = np.argmax(np.append(outward[1:] > JUMP * outward[:-1], True))
    is_near = distances <= outward[last]
    return Sketch(np.array([is_near.sum()]), values[is_near], column.weights[is_near])


def bent_line(column: Sketch, plain_spread: np.ndarray, dtype: np.dtype) -> Line | None:
    """None if a straight line with `plain_spread` serves this one column well enough."""
    near, values = _near_points(column), column.values
    median = near.quantile(0.5)
    reach = np.abs(values - median).max(keepdims=True)
    spreads = _bulk_spread(near, median, reach)
    spread = spreads[0]
    is_flat = _is_flat(
        near, spreads, plain_spread, reach, *_enough_rows(column, column.quantile(0.5))
    )
    if is_rounding(spread, median[0], dtype) or not is_flat:
        return None
    below, falls = _side(-values[::-1], -near.values[0], -median[0], spread)
    above, rises = _side(values, near.values[-1], median[0], spread)
    knots, slopes = (
        np.append(-below[::-1], above),
        np.concatenate([falls[::-1], [1 / spread], rises]),
    )
    return Line(knots, slopes, spread, median[0], near.weights.sum() / column.weights.sum())


def _side(
    values: np.ndarray, last_near: float, median: float, spread: float
) -> tuple[np.ndarray, np.ndarray]:
    """The knots from the top of the bulk upward, and the slopes between them."""
    top = last_near if last_near <= median + _LONG * spread else median + _KNEE * spread
    values = values[np.searchsorted(values, top, "right") - 1 :]
    if len(values) == 1:
        return values + max(values[0] - median, MARGIN * spread), np.empty(0)
    edge = values[:1] + _STEP * spread
    if len(values) == 2:  # one far value meets no other at a bound
        return edge, np.empty(0)
    if values[1] > edge + _STEP * spread:  # the bulk's line goes on a little way into a gap
        values = np.append(edge, values[1:])
    distances, jump, decade = np.maximum(values - median, spread), JUMP, _DECADE
    while len(places := _knot_places(distances, jump, decade)) > _MOST_KNOTS:
        jump, decade = 2 * jump, 2 * decade
    knots = values[places]
    widths, reach = np.diff(knots), distances[-1]
    rises = np.maximum(_TAIL * (widths / reach), _STEP)
    is_filled = np.diff(places) > 1
    of_gaps = np.where(np.append(is_filled[1:], False), _STEP, _LATER_GAP)
    of_gaps = np.append(_FIRST_GAP, of_gaps[1:])
    slopes = np.where(is_filled, rises, of_gaps) / widths
    slopes[0] = min(slopes[0], 1 / spread)
    beyond = min(slopes[-1], _TAIL / reach)
    return np.append(knots, knots[-1] + reach / 2), np.append(slopes, beyond)


def _knot_places(distances: np.ndarray, jump: float, decade: float) -> np.ndarray:
    """Both ends of each run of values that has no gap, and between them about one a decade."""
    logs = np.log(distances)
    breaks = [0, *np.flatnonzero(np.diff(logs) > math.log(jump)) + 1, len(logs)]
    places = []
    for start, stop in pairwise(breaks):
        run = logs[start:stop]
        marks = np.linspace(run[0], run[-1], 1 + round((run[-1] - run[0]) / math.log(decade)))
        places += [start, *start + np.searchsorted(run, marks[1:-1]), stop - 1]
    return np.unique(places)
