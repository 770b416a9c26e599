"""How the values of each column are spread, in a few points that can take in more rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from xpnn.data.ends import column_ends
from xpnn.tables.medians import sample_rows

_POINTS = 64
MANY_COLUMNS = 256  # from which a full sample would cost as much as an epoch
_WEIGHT_OF_AN_END = 1e-3
_WIDE_GAP = 0.3  # as a share of the distance from a column's middle point
_TIE = 1e-7  # so that rounding does not decide one


@dataclass(frozen=True)
class Sketch:
    """Distinct values in rising order, a column after another, and the rows that each stands for.

    Every column has its least and its greatest value.
    """

    counts: np.ndarray
    values: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, x: Any, weights: np.ndarray | None = None, samples: bool = True) -> "Sketch":
        """`x` may be sparse. Weights are above zero."""
        if not samples or isinstance(rows := sample_rows(x.shape[0]), slice):
            return every_value(x, weights).thinned()
        rows = rows[::2] if x.shape[1] >= MANY_COLUMNS else rows
        sample = every_value(x[rows], None if weights is None else weights[rows])
        sample.weights[:] *= x.shape[0] / len(rows)
        return sample._reaching(column_ends(x)).thinned()

    @cached_property
    def starts(self) -> np.ndarray:
        return self.counts.cumsum() - self.counts

    @property
    def columns(self) -> np.ndarray:
        """Of each point."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @property
    def ends(self) -> np.ndarray:
        starts = self.starts
        return self.values[np.array([starts, starts + self.counts - 1])]

    def each(self, of_columns: np.ndarray) -> np.ndarray:
        """A number for each column, as one for each point."""
        return of_columns.repeat(self.counts)

    def total(self) -> np.ndarray:
        """Each column's rows."""
        return np.add.reduceat(self.weights, self.starts)

    def mean(self, of_points: np.ndarray) -> np.ndarray:
        return np.add.reduceat(self.weights / self.each(self.total()) * of_points, self.starts)

    def quantile(self, share: float) -> np.ndarray:
        """The least value that this share of the rows do not exceed."""
        totals, starts = self.total(), self.starts
        at = self.weights.cumsum().searchsorted(totals.cumsum() - totals * (1 - share + _TIE))
        return self.values[np.minimum(np.maximum(at, starts), starts + self.counts - 1)]

    def distances(self, centre: np.ndarray) -> "Sketch":
        """From each column's centre. The rows that are at it weigh nothing."""
        distances = np.abs(self.values - self.each(centre))
        # Positive floats sort as their bits do, so one sort of integers orders every column.
        order = np.argsort(self.columns << 32 | distances.view(np.int64) >> 31, kind="stable")
        return Sketch(self.counts, distances[order], (self.weights * (distances > 0))[order])

    def column(self, column: int) -> "Sketch":
        points = slice(self.starts[column], self.starts[column] + self.counts[column])
        return Sketch(self.counts[column, None], self.values[points], self.weights[points])

    def take(self, columns: np.ndarray) -> "Sketch":
        counts = self.counts[columns]
        points = _runs(self.starts[columns], counts)
        return Sketch(counts, self.values[points], self.weights[points])

    def beside(self, other: "Sketch") -> "Sketch":
        """With the other's columns after its own."""
        return Sketch(
            np.append(self.counts, other.counts),
            np.append(self.values, other.values),
            np.append(self.weights, other.weights),
        )

    def put(self, columns: np.ndarray, other: "Sketch") -> "Sketch":
        order = np.arange(len(self.counts))
        order[columns] = len(order) + np.arange(len(columns))
        return self.beside(other).take(order)

    def merged(self, other: "Sketch") -> "Sketch":
        """Of the rows of both."""
        return self.with_all_of(other).thinned()

    def with_all_of(self, other: "Sketch") -> "Sketch":
        both, width = self.beside(other), len(self.counts)
        return _collected(both.columns % width, both.values, both.weights, width)

    def thinned(self, points: int = _POINTS) -> "Sketch":
        """Keeps points at even steps of rank and of weight, and neither hides nor makes a gap."""
        if self.counts.max() <= 2 * points:
            return self
        starts, is_kept = self.starts, np.zeros(len(self.values), bool)
        strides = np.maximum(self.counts // points, 1)
        is_kept[_runs(starts, -(-self.counts // strides), strides)] = True
        is_kept[starts + self.counts - 1] = True
        if len(long := np.flatnonzero(strides > 1)):
            totals, rows = self.total(), self.weights.cumsum()
            shares = (np.arange(1, points) - _TIE) / points - 1
            marks = rows[starts + self.counts - 1][long, None] + totals[long, None] * shares
            is_kept[rows.searchsorted(marks.ravel())] = True
            is_kept[self._showing_gaps(np.flatnonzero(is_kept))] = True
        kept = np.flatnonzero(is_kept)
        nearest = np.append(0, (kept[:-1] + kept[1:]) // 2 + 1)
        counts = np.diff(kept.searchsorted(starts), append=len(kept))
        return Sketch(counts, self.values[kept], np.add.reduceat(self.weights, nearest))

    @np.errstate(all="ignore")
    def _showing_gaps(self, kept: np.ndarray) -> np.ndarray:
        """The points beside each wide gap between these, and one an octave along a thin tail."""
        values, starts, counts = self.values, self.starts, self.counts
        low, middle, high = (values[starts + counts * quarter // 4] for quarter in (1, 2, 3))
        columns = np.repeat(
            np.arange(len(counts)), np.diff(kept.searchsorted(starts), append=len(kept))
        )
        steps, centres = np.diff(kept), middle[columns]
        offsets = values[kept] - centres
        (wide,) = (_is_wide(offsets[:-1], offsets[1:]) & (steps > 1)).nonzero()
        places = _runs(kept[wide], steps[wide])
        centres = centres[wide].repeat(steps[wide])
        first, second = values[places] - centres, values[places + 1] - centres
        least = (high - low)[columns[wide]].repeat(steps[wide])
        octaves = [np.frexp(np.maximum(np.abs(each) / least, 1))[1] for each in (first, second)]
        gaps = places[_is_wide(first, second)]
        return np.concatenate([gaps, gaps + 1, places[octaves[0] != octaves[1]]])

    def _reaching(self, ends: np.ndarray) -> "Sketch":
        is_new, starts = (ends != self.ends).T, self.starts
        at = np.array([starts, starts + self.counts]).T[is_new]
        values = np.insert(self.values, at, ends.T[is_new])
        weights = np.insert(self.weights, at, _WEIGHT_OF_AN_END)
        return Sketch(self.counts + is_new.sum(axis=1), values, weights)


def _runs(starts: np.ndarray, counts: np.ndarray, strides: np.ndarray | None = None) -> np.ndarray:
    """So many numbers from each start, one run after another."""
    before = counts.cumsum() - counts
    if strides is None:
        return np.arange(counts.sum()) + (starts - before).repeat(counts)
    steps = np.arange(counts.sum()) * strides.repeat(counts)
    return steps + (starts - before * strides).repeat(counts)


def _is_wide(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of the gaps between two offsets from a column's middle point."""
    return second - first > _WIDE_GAP * np.minimum(np.abs(first), np.abs(second))


def every_value(x: Any, weights: np.ndarray | None) -> Sketch:
    count, width = x.shape
    if sparse.issparse(x):
        weights = np.ones(count) if weights is None else weights
        rows, columns, values = sparse.find(x)
        with_zeros = np.flatnonzero(np.bincount(columns, minlength=width) < count)
        of_zeros = weights.sum() - np.bincount(columns, weights[rows], width)[with_zeros]
        return _collected(
            np.append(columns, with_zeros),
            np.append(values, np.zeros(len(with_zeros))),
            np.append(weights[rows], np.maximum(of_zeros, 0)),
            width,
        )
    values = np.array(x.T, order="C")
    if weights is not None:
        weights = weights[np.argsort(values)].ravel()
    values.sort()
    return _joined(np.arange(width) * count, values.ravel(), weights)


def _collected(columns: np.ndarray, values: np.ndarray, weights: np.ndarray, width: int) -> Sketch:
    order, counts = np.lexsort((values, columns)), np.bincount(columns, minlength=width)
    return _joined(np.cumsum(counts) - counts, values[order], weights[order])


def _joined(starts: np.ndarray, values: np.ndarray, weights: np.ndarray | None) -> Sketch:
    """From sorted columns, in which equal values become one point."""
    is_new = np.append(True, values[1:] != values[:-1])
    is_new[starts] = True
    firsts = np.flatnonzero(is_new)
    counts = np.diff(np.searchsorted(firsts, starts), append=len(firsts))
    rows = (
        np.diff(firsts, append=len(values)) if weights is None else np.add.reduceat(weights, firsts)
    )
    return Sketch(counts, values[firsts].astype(np.float64), rows.astype(np.float64))
