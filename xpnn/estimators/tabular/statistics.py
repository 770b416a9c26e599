"""The mean target and the count of each category, and of each pair of categories.

An embedding cannot learn a category from three rows, but these two numbers say what they show.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from xpnn.autodiff import constant
from xpnn.backend.arrays import Array
from xpnn.layers.base import BaseLayer

MANY_CATEGORIES = 48
_MOST_PAIRED_COLUMNS = 8
_MOST_ENTRIES_OF_PAIRS = 1 << 20
_PRIOR_ROWS = 2.0
_NO_CODE = -2  # which not even an unseen category has


class _Entries(NamedTuple):
    """The combinations of two columns' codes that occur, in order."""

    columns: tuple[int, int]
    firsts: np.ndarray
    seconds: np.ndarray
    of_rows: np.ndarray

    @classmethod
    def find(cls, cells: np.ndarray, first: int, second: int) -> "_Entries":
        a, b = (cells[:, column].astype(np.int64) for column in (first, second))
        base = int(b.max()) + 1
        keys, of_rows = np.unique(a * base + b, return_inverse=True)
        return cls((first, second), keys // base, keys % base, of_rows)


def _chosen(cells: np.ndarray, sizes: dict[int, int]) -> list[_Entries]:
    """A column alone is paired with itself."""
    columns = sorted(sizes, key=lambda column: -sizes[column])
    many = [column for column in columns if sizes[column] >= MANY_CATEGORIES]
    found = {column: _Entries.find(cells, column, column) for column in many}
    chosen, room = list(found.values()), _MOST_ENTRIES_OF_PAIRS
    for first, second in combinations(columns[:_MOST_PAIRED_COLUMNS], 2):
        if first in found:
            pair = _Entries.find(cells, first, second)
            # It must split the first column's categories, but not into single rows.
            if 1.05 * len(found[first].firsts) < len(pair.firsts) < min(0.9 * len(cells), room):
                chosen.append(pair)
                room -= len(pair.firsts)
    return chosen


def _totals(keys: np.ndarray, terms: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(keys, column) for column in terms.T])


def _described(totals: np.ndarray) -> np.ndarray:
    """From a weight and weighted sums of targets. With no rows, all are zero."""
    weight = np.maximum(totals[:, :1], 0)
    return np.hstack([np.log1p(weight) / 3, totals[:, 1:] / (weight + _PRIOR_ROWS)])


class Statistics(BaseLayer):
    """Finds each row's entry for each pair of columns, by a binary search, and gives its values."""

    def __init__(
        self,
        columns: np.ndarray,
        starts: np.ndarray,
        spans: np.ndarray,
        seconds: np.ndarray,
        values: np.ndarray,
    ) -> None:
        self.columns = columns
        """A row of first columns, and a row of second ones."""
        self.starts, self.spans = starts, spans
        """`spans[start + code]` is the first and last entry of that code in a first column."""
        self.seconds, self.values = seconds, values
        """For each entry. Entry 0 stands for all that training never saw."""

    @classmethod
    def fit(
        cls,
        cells: np.ndarray,
        sizes: Sequence[int],
        targets: np.ndarray,
        weights: np.ndarray,
        folds: np.ndarray,
    ) -> tuple["Statistics | None", np.ndarray]:
        """The layer, if any column needs it, and what to train on in place of its output.

        That comes from the other folds' rows, or each row would give its own target away.
        """
        by_column = dict(enumerate(sizes, cells.shape[1] - len(sizes)))
        chosen = _chosen(cells, by_column)
        terms = np.column_stack([weights, targets * weights[:, None]])
        held_out = np.empty((len(cells), len(chosen), terms.shape[1]), np.float32)
        starts, spans = list[int](), list[np.ndarray]()
        seconds, values = [np.array([_NO_CODE])], [0 * terms[:1]]
        for place, entries in enumerate(chosen):
            totals = _totals(entries.of_rows, terms)
            shares = np.unique(entries.of_rows * (folds.max() + 1) + folds, return_inverse=True)[1]
            held_out[:, place] = _described(
                totals[entries.of_rows] - _totals(shares, terms)[shares]
            )
            codes = np.arange(-1, by_column[entries.columns[0]])
            first, stop = (np.searchsorted(entries.firsts, codes, s) for s in ("left", "right"))
            span = np.column_stack([first, stop - 1]) + sum(map(len, seconds))
            starts.append(sum(len(span) for span in spans) + 1)
            spans.append(span * (stop > first)[:, None])
            seconds.append(entries.seconds)
            values.append(_described(totals))
        if not chosen:
            return None, np.empty((len(cells), 0), np.float32)
        whole = (
            np.array([e.columns for e in chosen]).T,
            starts,
            np.vstack(spans),
            np.hstack(seconds),
        )
        arrays = [*(np.array(a, np.int32) for a in whole), np.vstack(values).astype(np.float32)]
        return cls(*arrays), held_out.reshape(len(cells), -1)

    def forward(self, x: Array) -> Array:
        span = constant(self.spans)[x[:, self.columns[0]] + self.starts]
        entry, last, code = span[..., 0], span[..., 1], x[:, self.columns[1]]
        seconds = constant(self.seconds)
        for power in reversed(range(int(np.diff(self.spans).max()).bit_length())):
            further = np.minimum(entry + 2**power, last)
            entry = np.where(seconds[further] <= code, further, entry)
        return constant(self.values)[np.where(seconds[entry] == code, entry, 0)].reshape(len(x), -1)
