"""What a model remembers of its training rows, so that its scaling can follow later ones."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import sparse

from xpnn.data.ends import column_ends
from xpnn.estimators.mlp.scaling import Gaps
from xpnn.estimators.mlp.sketch import Sketch, every_value

_KEPT_POINTS = 24
_GROWTH = 1.5  # all the columns are looked at each time that the rows grow this much
_SAMPLED_ROWS, _MOST_WAITING = 256, 256
_GOLDEN = (5**0.5 - 1) / 2  # its multiples never fall in step with the passes over a file
_MOST_COMPARED = 1 << 22


def _dense(x: Any) -> np.ndarray:
    return x.toarray() if sparse.issparse(x) else x


@dataclass
class Seen:
    """Most chunks only leave a few rows waiting, since a sketch costs more than a step."""

    sketch: Sketch
    rows: int
    sketched_rows: int
    calm: np.ndarray
    """Two rows. A value outside them, unless it is one of `ends`, calls for a look at once."""
    ends: np.ndarray
    waiting: list[tuple[Any, np.ndarray]] = field(default_factory=list)
    """Rows that are not in the sketch yet, and how many each stands for."""
    unlinked: Sketch | None = None
    """The values of earlier such rows, each column's apart, so that no row can be read back."""
    unlinked_rows: int = 0

    @classmethod
    def first(cls, sketch: Sketch, rows: int, ends: np.ndarray, bounds: np.ndarray) -> "Seen":
        seen = cls(sketch.thinned(_KEPT_POINTS), rows, rows, ends, ends)
        seen.expect(slice(None), ends, bounds)
        return seen

    @np.errstate(over="ignore", invalid="ignore")
    def expect(self, columns: Any, ends: np.ndarray, bounds: np.ndarray) -> None:
        """Values may go a quarter of the way to their bounds; a constant may not move."""
        calm = np.where(ends[0] == ends[1], ends, np.clip(0.75 * ends + 0.25 * bounds, *bounds))
        self.calm, self.ends = self.calm.copy(), self.ends.copy()
        self.calm[:, columns], self.ends[:, columns] = calm, ends

    def add(
        self, x: Any, weights: np.ndarray | None, gaps: Gaps | None = None
    ) -> tuple[np.ndarray, np.ndarray, Sketch] | None:
        """If any columns need a look: those, whether each has strayed, and their sketch."""
        count, before = x.shape[0], self.rows
        self.rows += count
        strays, is_stray_row = self._strays(x)
        if gaps is not None and len(gaps.columns):
            values = _dense(x[:, gaps.columns])
            is_inside = (gaps.lows < values) & (values < gaps.highs)
            if is_inside.any():
                strays = np.union1d(strays, gaps.columns[is_inside.any(axis=0)])
                is_stray_row |= is_inside.any(axis=1)
        stride = 1 + self.sketched_rows // _SAMPLED_ROWS
        is_due = self.rows >= _GROWTH * self.sketched_rows
        is_sampled = np.arange(before, self.rows) * _GOLDEN % 1 < 1 / stride
        if not (is_due or len(strays) or np.count_nonzero(is_sampled)):
            return None
        weights = np.ones(count) if weights is None else weights
        shares = np.where(is_stray_row, 1, stride * is_sampled)
        picked = np.flatnonzero(shares)
        if is_due or len(picked) + self._waiting_rows > _MOST_WAITING:
            sketch = self._with_waiting(None).merged(Sketch.of(x, weights))
            self._start_from(sketch.thinned(_KEPT_POINTS))
            self.sketched_rows, columns = self.rows, np.arange(x.shape[1])
            return columns, np.isin(columns, strays), sketch
        self.waiting.append((x[picked], (weights * shares)[picked]))
        return (
            (strays, np.ones(len(strays), bool), self._with_waiting(strays))
            if len(strays)
            else None
        )

    def append_zeros(self, count: int) -> None:
        """Columns that every row so far had a zero in."""
        sketch, zeros = self._with_waiting(None), np.zeros((2, count))
        more = Sketch(np.ones(count, int), zeros[0], np.full(count, float(self.rows)))
        self._start_from(sketch.thinned(_KEPT_POINTS).beside(more))
        self.calm, self.ends = np.hstack([self.calm, zeros]), np.hstack([self.ends, zeros])

    def _strays(self, x: Any) -> tuple[np.ndarray, Any]:
        """The columns that hold a value which is not calm, and a flag for each row that does."""
        ends = column_ends(x)
        (columns,) = ((ends[0] < self.calm[0]) | (ends[1] > self.calm[1])).nonzero()
        if not len(columns):
            return columns, False
        if x.shape[0] * len(columns) > _MOST_COMPARED:
            return columns, True
        values = _dense(x[:, columns])
        (low, high), (least, most) = self.calm[:, columns], self.ends[:, columns]
        is_stray = ((values < low) & (values != least)) | ((values > high) & (values != most))
        return columns[is_stray.any(axis=0)], is_stray.any(axis=1)

    def without_rows(self) -> "Seen":
        """One that will do just the same, and that can be stored: it holds no row of the data."""
        values, count = self._waiting_values(None), self._waiting_rows
        return replace(self, waiting=[], unlinked=values, unlinked_rows=count)

    def _start_from(self, sketch: Sketch) -> None:
        self.sketch, self.waiting, self.unlinked, self.unlinked_rows = sketch, [], None, 0

    @property
    def _waiting_rows(self) -> int:
        return self.unlinked_rows + sum(len(weights) for _, weights in self.waiting)

    def _waiting_values(self, columns: np.ndarray | None) -> Sketch | None:
        earlier = self.unlinked
        earlier = earlier if earlier is None or columns is None else earlier.take(columns)
        if not self.waiting:
            return earlier
        parts, weights = zip(*self.waiting, strict=True)
        if any(map(sparse.issparse, parts)):
            rows = sparse.vstack(list(map(sparse.csr_array, parts)), "csr")
        else:
            rows = np.concatenate(parts)
        later = every_value(rows if columns is None else rows[:, columns], np.concatenate(weights))
        return later if earlier is None else earlier.with_all_of(later)

    def _with_waiting(self, columns: np.ndarray | None) -> Sketch:
        sketch = self.sketch if columns is None else self.sketch.take(columns)
        values = self._waiting_values(columns)
        return sketch if values is None else sketch.merged(values.thinned())
