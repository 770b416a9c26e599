"""Finding a centre and a spread for each column, which outliers and rare values do not upset."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

_SAMPLE_ROWS = 2048
_LONG_ROW, _CACHED_VALUES = 1024, 1 << 17
_UPPER_SHARE = 0.1 + 1e-7  # so that rounding does not decide a tie
_NORMAL_TYPICAL = 1.645  # nine in ten normal values lie within this many deviations

# A spread is widened to keep scaled values below these: in any column, as far as that shrinks the
# bulk by no more than _MOST_SHRINKING; and in one that mostly holds a single value.
_LARGEST, _LARGEST_RARE = 30, 10
_MOST_SHRINKING = 10

# In units of a column's typical distance from its centre. Values past _TAME are clipped if no tail
# leads out to them from _NEAR, or if the column reaches past _WILD.
_NEAR, _TAME, _WILD = 10, 100, 2000
_VALUES_TO_JUDGE = 10

# Until a stream has shown this many rows, a scaled value above _LARGEST_EARLY widens its column.
_ROWS_TO_SETTLE, _LARGEST_EARLY = 100, 4


@dataclass
class Scaling:
    """scaled = (clip(raw, *bounds) - centre) / spread"""

    centre: np.ndarray
    spread: np.ndarray
    reach: np.ndarray
    """The greatest distance from the centre so far; zero for a column that has not varied."""
    largest: np.ndarray
    """A scaled value above this in later data widens the column."""
    bounds: np.ndarray | None = None
    rows_to_settle: int = 0

    @classmethod
    def fixed(cls, spread: np.ndarray) -> "Scaling":
        endless = np.full_like(spread, np.inf)
        return cls(np.zeros_like(spread), spread, endless, endless)

    @cached_property
    def shifted(self) -> np.ndarray:
        """The columns whose centre is not zero."""
        return np.flatnonzero(self.centre)

    def expect_stream(self, first_rows: int) -> None:
        self.rows_to_settle = max(0, _ROWS_TO_SETTLE - first_rows)

    def widen(self, x: Any, dtype: np.dtype) -> np.ndarray | None:
        """Make room for rows that the first ones did not foretell. Returns each spread's growth."""
        largest = np.minimum(self.largest, _LARGEST_EARLY) if self.rows_to_settle else self.largest
        self.rows_to_settle = max(0, self.rows_to_settle - x.shape[0])
        if largest.min() == np.inf:
            return None
        ends = _ends(x) if self.bounds is None else np.clip(_ends(x), *self.bounds)
        reach = _reach(ends, self.centre, dtype)
        grows = reach > np.where(self.reach > 0, np.maximum(self.reach, largest * self.spread), 0)
        self.reach = np.maximum(self.reach, reach)
        if not grows.any():
            return None
        before, self.spread = self.spread, np.where(grows, _usable(reach, dtype), self.spread)
        return self.spread / before


class _Summary(NamedTuple):
    """Of each column. The last three are of the values that are not its median."""

    median: np.ndarray
    typical_distance: np.ndarray
    mass: np.ndarray
    counts: np.ndarray


def sample_rows(count: int) -> np.ndarray | slice:
    """Enough rows for a quantile, and the same ones each time."""
    if count <= _SAMPLE_ROWS:
        return slice(None)
    return np.sort(np.random.default_rng(0).choice(count, _SAMPLE_ROWS, replace=False))


def density(x: Any, scaling: Scaling | None) -> float:
    """About what share of the scaled values are not zero."""
    sample = x[:: 1 + x.shape[0] // 256]
    centre = np.zeros(x.shape[1]) if scaling is None else scaling.centre
    if not sparse.issparse(sample):
        return float(np.mean(sample != centre.astype(sample.dtype)))
    return len(_distances(sample, centre)[0]) / (sample.shape[0] * sample.shape[1])


def robust_scaling(x: Any, weights: np.ndarray | None, dtype: np.dtype, clips: bool) -> Scaling:
    """The median, and a spread that for normal values is their deviation. `x` may be sparse."""
    if weights is not None and not weights.all():
        x, weights = x[weights > 0], weights[weights > 0]
    rows = sample_rows(x.shape[0])
    sample = x[rows].astype(dtype, copy=False)
    row_weights = np.ones(sample.shape[0]) if weights is None else weights[rows]
    is_plain = weights is None and not sparse.issparse(sample)
    centre, typical, mass, counts = _sorted(sample) if is_plain else _weighed(sample, row_weights)
    ends = _ends(x)
    reach = _reach(ends, centre, dtype)
    typical = np.where(mass > 0, typical, reach)

    suspects = np.flatnonzero((counts >= _VALUES_TO_JUDGE) & (reach / _TAME > typical))
    bounds = _bounds(x, suspects, centre, typical) if clips and len(suspects) else None
    if bounds is not None:
        reach = _reach(np.clip(ends, *bounds), centre, dtype)

    is_rare = (2 * mass < row_weights.sum()) | (reach == 0)
    spread = typical / _NORMAL_TYPICAL
    if clips:
        for_tails = np.minimum(reach / _LARGEST, _MOST_SHRINKING * spread)
        spread = np.maximum(spread, np.where(is_rare, reach / _LARGEST_RARE, for_tails))
    spread = np.where(reach > 0, _usable(spread, dtype), _size_of(centre, dtype))
    return Scaling(centre, spread, reach, np.where(is_rare, _LARGEST_RARE, np.inf), bounds)


def standard_scaling(y: np.ndarray, weights: np.ndarray | None, dtype: np.dtype) -> Scaling:
    """The mean and the deviation, which are what a squared error measures against."""
    centre = np.average(y, axis=0, weights=weights)
    reach = _reach(_ends(y), centre, np.dtype(np.float64))
    unit = np.where(reach > 0, reach, 1)  # so that no square overflows
    spread = unit * np.sqrt(np.average(((y - centre) / unit) ** 2, axis=0, weights=weights))
    varies = (reach > 0) & (spread > 0)
    spread = np.where(varies, spread, _size_of(centre, dtype))
    return Scaling(centre, spread, reach * varies, np.where(varies, np.inf, _LARGEST_RARE))


def _dense(x: Any) -> np.ndarray:
    return x.toarray() if sparse.issparse(x) else x


def _ends(x: Any) -> np.ndarray:
    """Each column's least and greatest value, as two rows."""
    if sparse.issparse(x):
        x = sparse.csc_array(x)
        return np.array([x.min(axis=0).toarray().ravel(), x.max(axis=0).toarray().ravel()], float)
    # NumPy is slow over short rows, so several are taken as one; and both passes share the cache.
    joined = max(1, _LONG_ROW // x.shape[1])
    whole = len(x) - len(x) % joined
    if x.size > _CACHED_VALUES and joined < len(x) and x.flags.c_contiguous:
        rows = x[:whole].reshape(-1, joined * x.shape[1])
        pieces = np.array_split(rows, min(len(rows) // 8, rows.size // _CACHED_VALUES) + 1)
        ends = np.array([(piece.min(axis=0), piece.max(axis=0)) for piece in pieces])
        x = np.vstack([ends.reshape(-1, x.shape[1]), x[whole:]])
    return np.array([x.min(axis=0), x.max(axis=0)], np.float64)


def _reach(ends: np.ndarray, centre: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Differences that rounding alone could make do not count."""
    reach = np.maximum(centre - ends[0], ends[1] - centre)
    return np.where(reach > 4 * np.finfo(dtype).eps * np.abs(centre), reach, 0)


def _usable(spread: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Kept where its inverse is a normal number."""
    tiny = float(np.finfo(dtype).tiny)
    return np.clip(spread, 16 * tiny, 1 / (16 * tiny))


def _size_of(centre: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return _usable(np.where(centre == 0, 1, np.abs(centre)), dtype)


def _weighed(sample: Any, weights: np.ndarray) -> _Summary:
    centre, width = _medians(sample, weights), sample.shape[1]
    rows, columns, distances = _distances(sample, centre)
    typical, mass = _upper_decile(distances, columns, weights[rows], width)
    return _Summary(centre, typical, mass, np.bincount(columns, minlength=width))


def _sorted(sample: np.ndarray) -> _Summary:
    """As `_weighed` with equal weights, and several times as fast."""
    columns, count = np.array(sample.T, order="C"), len(sample)
    columns.sort()
    centre = columns[:, (count - 1) // 2].astype(np.float64)
    distances = columns - centre[:, None]
    np.abs(distances, out=distances).sort()
    counts = np.count_nonzero(distances, axis=1)
    beyond = (counts * _UPPER_SHARE).astype(int)
    return _Summary(centre, distances[np.arange(len(centre)), -1 - beyond], counts, counts)


def _medians(sample: Any, weights: np.ndarray) -> np.ndarray:
    # Any other column's median is zero, so a sparse matrix grows at most twofold here.
    filled = np.flatnonzero(2 * ((sample != 0).T @ weights) >= weights.sum())
    columns = np.ascontiguousarray(_dense(sample[:, filled]).T)
    order = np.argsort(columns, axis=1)
    middle = np.argmax(2 * np.cumsum(weights[order], axis=1) >= weights.sum(), axis=1)
    each, centre = np.arange(len(filled)), np.zeros(sample.shape[1])
    centre[filled] = columns[each, order[each, middle]]
    return centre


def _distances(sample: Any, centre: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row and column of each value that is not its column's centre, and how far it is."""
    if sparse.issparse(sample):
        rows, columns, differences = sparse.find(subtract_sparse(sample, centre))
    else:
        rows, columns = np.divmod(
            np.flatnonzero(sample != centre.astype(sample.dtype)), len(centre)
        )
        differences = sample[rows, columns] - centre[columns]
    return rows, columns, np.abs(differences, dtype=np.float64)


def subtract_sparse(x: Any, centre: np.ndarray) -> Any:
    """x - centre, which fills only the columns whose centre is not zero."""
    rows, shifted = x.shape[0], np.flatnonzero(centre != 0)
    if not len(shifted):
        return x
    parts = np.tile(centre[shifted], rows), np.tile(shifted, rows)
    return x - sparse.csr_array((*parts, np.arange(rows + 1) * len(shifted)), x.shape)


def _upper_decile(
    distances: np.ndarray, columns: np.ndarray, weights: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the distance that nine tenths of its weight lie within; and that weight."""
    mass = np.bincount(columns, weights, width)
    if not len(distances):
        return np.zeros(width), mass
    # Positive floats sort as their bits do, so one sort of integers orders every column.
    order = np.argsort(columns.astype(np.int64) << 32 | distances.view(np.int64) >> 31)
    at = np.searchsorted(np.cumsum(weights[order]), np.cumsum(mass) - mass * _UPPER_SHARE)
    return distances[order[np.minimum(at, len(order) - 1)]], mass


def _bounds(
    x: Any, suspects: np.ndarray, centre: np.ndarray, typical: np.ndarray
) -> np.ndarray | None:
    """Just past the tame values, on a side that has wild ones, so that those still stand out."""
    bounds = np.repeat([[-np.inf], [np.inf]], x.shape[1], axis=1)
    block = x[:, suspects].tocsc() if sparse.issparse(x) else x[:, suspects]
    for place, column in enumerate(suspects):
        values, unit = _dense(block[:, [place]]).astype(np.float64), typical[column]
        distances = np.abs(values - centre[column])
        is_tame = distances / _TAME <= unit
        if distances.max() / _WILD > unit or distances[is_tame].max() / _NEAR <= unit:
            low, high = values[is_tame].min(), values[is_tame].max()
            bounds[0, column] = low - unit if values.min() < low else -np.inf
            bounds[1, column] = high + unit if values.max() > high else np.inf
    return bounds if np.isfinite(bounds).any() else None
