"""The map of each input column to about unit size, which keeps distinct values apart."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from xpnn.estimators.mlp.sketch import Sketch
from xpnn.estimators.mlp.spans import spans_of, with_voids
from xpnn.estimators.mlp.tails import (
    FLATTEST,
    MANY_ROWS,
    MARGIN,
    NORMAL_DECILE,
    Line,
    bent_line,
    is_rounding,
    may_be_flat,
)
from xpnn.layers import rescale
from xpnn_kernels.formulas.estimators import ramp

# A spread is widened to keep scaled values below these: in any column, and in one that mostly
# holds a single value.
_LARGEST, _LARGEST_RARE = 30, 10
_MOST_ROOM = 1024  # in reaches of a column, if one row is all that shows its range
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
    spans: np.ndarray
    """The start and end of each stretch near training values. Mostly they are just the bounds."""

    @property
    def is_constant(self) -> np.ndarray:
        return self.ends[0] == self.ends[1]

    @property
    def bounds(self) -> np.ndarray:
        return self.knots[[0, -1]]

    @property
    def anchor(self) -> np.ndarray:
        """The median; or, where that is a marker past a bound, the bound."""
        return np.clip(self.median, *self.bounds)

    @cached_property
    @np.errstate(over="ignore")
    def limits(self) -> np.ndarray:
        """Pairs of rows. A value that is inside none of them is warned of."""
        # A few rows tell little of a range, as at an image's border: like columns tell more.
        is_unsure = (self.rare_rows < MANY_ROWS) & ~self.is_constant
        if not is_unsure.any():
            return self.spans
        reach = np.abs(self.ends - self.median).max(axis=0)
        alike = np.sort(reach[np.isfinite(self.rare_rows) & ~self.is_constant])
        most = reach * (_MOST_ROOM / np.maximum(self.rare_rows, 1))
        room = np.where(is_unsure, np.minimum(2 * alike[(len(alike) - 1) // 2], most), 0)
        return np.vstack([self.spans, self.median - room, self.median + room])

    @cached_property
    def far_zeros(self) -> np.ndarray:
        return rescale.far_zeros(self.limits)

    @cached_property
    def core(self) -> np.ndarray:
        """Two rows: the span around `anchor`. Outside it, the model's outputs are held."""
        first = 2 * (self.spans[1::2] < self.anchor).sum(axis=0)
        span = np.take_along_axis(self.spans, np.array([first, first + 1]), axis=0)
        return np.where(np.isinf(span), span, np.clip(span, *self.bounds))

    @cached_property
    def outlying(self) -> np.ndarray:
        """The columns whose training values go outside `core`, so that later ones often will."""
        return np.flatnonzero((self.ends[0] < self.core[0]) | (self.ends[1] > self.core[1]))

    @cached_property
    @np.errstate(over="ignore")
    def gaps(self) -> Gaps:
        """The voids between spans, and the pieces so flat that values inside would all but meet."""
        low, high = self.knots[:-1] - self.median, self.knots[1:] - self.median
        is_flat = (low > 0) & (high > _GAP * low) | (high < 0) & (low < _GAP * high)
        starts, ends = self.spans[1:-1:2], self.spans[2::2]
        is_gap = np.vstack([is_flat, starts < ends])
        lows, highs = np.vstack([self.knots[:-1], starts]), np.vstack([self.knots[1:], ends])
        return Gaps(is_gap.nonzero()[1], lows[is_gap], highs[is_gap])

    @cached_property
    def of_zero(self) -> np.ndarray:
        return self.scaled(np.zeros_like(self.median))

    @cached_property
    def shifted(self) -> np.ndarray:
        """The columns in which zero does not scale to zero."""
        return np.flatnonzero(self.of_zero)

    @cached_property
    def is_zero_far(self) -> bool:
        return bool(self.core[0].max() > 0 or self.core[1].min() < 0)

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
        spans = 1 + np.count_nonzero((taken["spans"][1:-1:2] < taken["spans"][-1]).any(axis=1))
        taken["spans"] = taken["spans"][: 2 * spans]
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


def reach_of(ends: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The greatest distance from the centre, unless it is only float64's rounding."""
    reach = np.maximum(centre - ends[0], ends[1] - centre)
    return np.where(is_rounding(reach, centre, np.float64), 0, reach)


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
    distances, reach = sketch.distances(median), reach_of(ends, median)
    rows, varies = distances.total(), reach > 0
    is_rare = 2 * rows < sketch.total()
    for_tails = reach / np.where(is_rare, _LARGEST_RARE, _LARGEST)
    spread = np.maximum(distances.quantile(0.9) / NORMAL_DECILE, for_tails)
    spread = usable_spread(spread, median, varies, dtype)
    # A constant column has no weight, so nothing in it needs holding.
    margins = np.where(varies, np.maximum(np.abs(ends - median), MARGIN * spread), np.inf)
    knots = np.clip(ends + margins * [[-1], [1]], -largest, largest)
    ends, rare_rows = np.where(varies, ends, median), np.where(is_rare, rows, np.inf)
    return Scaling(median, knots, 1 / spread[None], median, spread, ends, rare_rows, knots)


@np.errstate(over="ignore", invalid="ignore")
def suspects(sketch: Sketch, straight: Scaling) -> np.ndarray:
    """The columns that may need bending."""
    return np.flatnonzero(may_be_flat(sketch, straight.median, straight.spread))


@np.errstate(over="ignore", invalid="ignore")
def parted(sketch: Sketch, scaling: Scaling) -> np.ndarray:
    """The columns that may have a void."""
    return with_voids(sketch, scaling.anchor, scaling.spread, scaling.bounds)


@np.errstate(over="ignore", invalid="ignore")
def with_spans(sketch: Sketch, scaling: Scaling) -> Scaling:
    if not len(columns := parted(sketch, scaling)):
        return replace(scaling, spans=scaling.bounds)
    some = scaling.take(columns)
    lines = zip(columns, some.anchor, some.spread, some.bounds.T, strict=True)
    spans = [spans_of(sketch.column(column).values, *line)[:, None] for column, *line in lines]
    return replace(scaling, spans=scaling.bounds).put(
        columns, replace(some, spans=_side_by_side(spans))
    )


def flattened(sketch: Sketch, straight: Scaling, dtype: np.dtype) -> np.ndarray:
    """The columns in which values beyond a void leave the rest little of a straight line."""
    bent = with_spans(sketch, bent_scaling(sketch, straight, dtype))
    has_void = bent.spans[1] < bent.spans[-1]
    return np.flatnonzero(has_void & (straight.spread / FLATTEST > bent.spread))


@np.errstate(over="ignore", invalid="ignore")
def bent_scaling(sketch: Sketch, straight: Scaling, dtype: np.dtype) -> Scaling:
    """`straight`, but for the columns that it would flatten."""
    lines: dict[int, Line] = {}
    for column in suspects(sketch, straight):
        if line := bent_line(sketch.column(column), straight.spread[column, None], dtype):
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


def subtract_sparse(x: Any, centre: np.ndarray) -> Any:
    """x - centre, which fills only the columns whose centre is not zero."""
    rows, shifted = x.shape[0], np.flatnonzero(centre != 0)
    if not len(shifted):
        return x
    parts = np.tile(centre[shifted], rows), np.tile(shifted, rows)
    return x - sparse.csr_array((*parts, np.arange(rows + 1) * len(shifted)), x.shape)
