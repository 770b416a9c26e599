"""The map of each input column to about unit size, which keeps distinct values apart."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from xpnn.estimators.mlp.sketch import Sketch
from xpnn.estimators.mlp.tails import MARGIN, NORMAL_DECILE, Line, bent_line, may_be_flat
from xpnn_kernels.formulas.estimators import ramp

# A spread is widened to keep scaled values below these: in any column, and in one that mostly
# holds a single value.
_LARGEST, _LARGEST_RARE = 30, 10
_ROWS_TO_KNOW_A_RANGE = 100
_GAP = 100  # how many times as far from the median a piece ends as it begins

# A bent column is centred on its bulk, even where most rows hold a marker; but not on a smaller
# share of the rows than this, so that a sparse column stays sparse.
_SHARE_TO_CENTRE = 0.04


class Gaps(NamedTuple):
    columns: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


@dataclass(frozen=True)
class Scaling:
    """The arrays of a `Rescale` layer, and what they came from. The last axis is the columns."""

    median: np.ndarray
    """The raw value that scales to zero."""
    knots: np.ndarray
    """The first and the last are the bounds. A column with fewer pieces repeats its last."""
    slopes: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    """In the bulk of a column, scaled = (raw - centre) / spread."""
    ends: np.ndarray
    """The least and greatest training values; both the median if the column has not varied."""
    rare_rows: np.ndarray
    """In a column that mostly holds one value, how many rows did not; elsewhere infinity."""

    @property
    def is_constant(self) -> np.ndarray:
        return self.ends[0] == self.ends[1]

    @property
    def bounds(self) -> np.ndarray:
        return self.knots[[0, -1]]

    @cached_property
    @np.errstate(over="ignore")
    def limits(self) -> np.ndarray:
        """Two rows, outside which a value is far. Mostly they are the bounds."""
        # A few rows tell little of a range, as at an image's border: like columns tell more.
        reach = np.abs(self.ends - self.median).max(axis=0)
        alike = np.sort(reach[np.isfinite(self.rare_rows) & ~self.is_constant])
        usual = alike[(len(alike) - 1) // 2] if len(alike) else 0
        room = np.where(self.rare_rows < _ROWS_TO_KNOW_A_RANGE, 2 * usual, 0)
        past_marker = 2 * self.ends - np.clip(self.ends, *self.bounds)
        options = np.vstack([self.bounds, past_marker, self.median - room, self.median + room])
        return np.array([options.min(axis=0), options.max(axis=0)])

    @cached_property
    @np.errstate(over="ignore")
    def gaps(self) -> Gaps:
        """The pieces so flat that values inside them would all but meet."""
        low, high = self.knots[:-1] - self.median, self.knots[1:] - self.median
        is_gap = (low > 0) & (high > _GAP * low) | (high < 0) & (low < _GAP * high)
        return Gaps(is_gap.nonzero()[1], self.knots[:-1][is_gap], self.knots[1:][is_gap])

    @cached_property
    def of_zero(self) -> np.ndarray:
        return self.scaled(np.zeros_like(self.median))

    @cached_property
    def shifted(self) -> np.ndarray:
        """The columns in which zero does not scale to zero."""
        return np.flatnonzero(self.of_zero)

    @cached_property
    def through_zero(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ends and slope of the piece that zero lies on. It is empty if zero is held."""
        piece, each = (self.knots[1:-1] < 0).sum(axis=0), np.arange(len(self.median))
        low, high = self.knots[piece, each], self.knots[piece + 1, each]
        return low, np.where((low <= 0) & (high >= 0), high, -np.inf), self.slopes[piece, each]

    @cached_property
    def is_zero_far(self) -> bool:
        return bool(self.limits[0].max() > 0 or self.limits[1].min() < 0)

    def scaled(self, values: np.ndarray, columns: Any = slice(None)) -> np.ndarray:
        """Of rows, or of single values that lie in these columns."""
        median, knots, total = self.median[columns], self.knots, 0
        for piece, slope in enumerate(self.slopes):
            low, high = knots[piece][columns], knots[piece + 1][columns]
            total += ramp(values, median, low, high, slope[columns])
        return np.asarray(total)

    def take(self, columns: np.ndarray) -> "Scaling":
        taken = {f.name: getattr(self, f.name)[..., columns] for f in fields(self)}
        pieces = 1 + np.count_nonzero((taken["knots"][1:-1] < taken["knots"][-1]).any(axis=1))
        taken["knots"], taken["slopes"] = taken["knots"][: pieces + 1], taken["slopes"][:pieces]
        return Scaling(**taken)

    def beside(self, other: "Scaling") -> "Scaling":
        """With the other's columns after its own."""
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return Scaling(*map(_side_by_side, pairs))

    def put(self, columns: np.ndarray, other: "Scaling") -> "Scaling":
        order = np.arange(len(self.median))
        order[columns] = len(order) + np.arange(len(columns))
        return self.beside(other).take(order)


def _side_by_side(arrays: Any) -> np.ndarray:
    """A matrix with fewer rows than another repeats its last."""
    if arrays[0].ndim == 1:
        return np.concatenate(arrays)
    rows = np.arange(max(map(len, arrays)))
    return np.hstack([array.take(rows, axis=0, mode="clip") for array in arrays])


def reach_of(ends: np.ndarray, centre: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The greatest distance from the centre. One that rounding alone could make does not count."""
    reach = np.maximum(centre - ends[0], ends[1] - centre)
    return np.where(reach > 4 * np.finfo(dtype).eps * np.abs(centre), reach, 0)


def usable_spread(
    spread: np.ndarray, centre: np.ndarray, varies: np.ndarray, dtype: np.dtype
) -> np.ndarray:
    """Kept where its inverse is a normal number. A constant takes its own size."""
    spread = np.where(varies, spread, np.where(centre == 0, 1, np.abs(centre)))
    tiny = float(np.finfo(dtype).tiny)
    return np.clip(spread, 16 * tiny, 1 / (16 * tiny))


@np.errstate(over="ignore", invalid="ignore")
def straight_scaling(sketch: Sketch, dtype: np.dtype) -> Scaling:
    """By the median, and a spread that for normal values is their deviation."""
    median, ends, largest = sketch.quantile(0.5), sketch.ends, float(np.finfo(dtype).max)
    distances, reach = sketch.distances(median), reach_of(ends, median, dtype)
    rows, varies = distances.total(), reach > 0
    is_rare = 2 * rows < sketch.total()
    for_tails = reach / np.where(is_rare, _LARGEST_RARE, _LARGEST)
    spread = np.maximum(distances.quantile(0.9) / NORMAL_DECILE, for_tails)
    spread = usable_spread(spread, median, varies, dtype)
    # A constant column has no weight, so nothing in it needs holding.
    margins = np.where(varies, np.maximum(np.abs(ends - median), MARGIN * spread), np.inf)
    knots = np.clip(ends + margins * [[-1], [1]], -largest, largest)
    ends, rare_rows = np.where(varies, ends, median), np.where(is_rare, rows, np.inf)
    return Scaling(median, knots, 1 / spread[None], median, spread, ends, rare_rows)


@np.errstate(over="ignore", invalid="ignore")
def suspects(sketch: Sketch, straight: Scaling) -> np.ndarray:
    """The columns that may need bending."""
    return np.flatnonzero(may_be_flat(sketch, straight.median, straight.spread))


@np.errstate(over="ignore", invalid="ignore")
def bent_scaling(sketch: Sketch, straight: Scaling, dtype: np.dtype) -> Scaling:
    """`straight`, but for the columns that it would flatten."""
    lines: dict[int, Line] = {}
    starts = sketch.starts
    for column in suspects(sketch, straight):
        points = slice(starts[column], starts[column] + sketch.counts[column])
        alone = Sketch(sketch.counts[column, None], sketch.values[points], sketch.weights[points])
        if line := bent_line(alone, straight.spread[column, None], float(np.finfo(dtype).eps)):
            lines[column] = line
    if not lines:
        return straight
    columns, info = np.array(list(lines)), np.finfo(dtype)
    knots, slopes, spreads, insides, shares = zip(*lines.values(), strict=True)
    before, spread, inside = straight.take(columns), np.array(spreads), np.array(insides)
    bent = replace(
        before,
        median=np.where(np.array(shares) < _SHARE_TO_CENTRE, before.median, inside),
        knots=np.clip(_side_by_side([k[:, None] for k in knots]), -info.max, info.max),
        slopes=np.clip(_side_by_side([s[:, None] for s in slopes]), 2 * info.tiny, info.max),
        spread=spread,
    )
    return straight.put(columns, replace(bent, centre=inside - spread * bent.scaled(inside)))


def density(x: Any, scaling: Scaling | None) -> float:
    """About what share of the scaled values are not zero."""
    sample = x[:: 1 + x.shape[0] // 256]
    median = np.zeros(x.shape[1]) if scaling is None else scaling.median
    if not sparse.issparse(sample):
        return float(np.mean(sample != median.astype(sample.dtype)))
    return subtract_sparse(sample, median).count_nonzero() / (sample.shape[0] * sample.shape[1])


def subtract_sparse(x: Any, centre: np.ndarray) -> Any:
    """x - centre, which fills only the columns whose centre is not zero."""
    rows, shifted = x.shape[0], np.flatnonzero(centre != 0)
    if not len(shifted):
        return x
    parts = np.tile(centre[shifted], rows), np.tile(shifted, rows)
    return x - sparse.csr_array((*parts, np.arange(rows + 1) * len(shifted)), x.shape)
