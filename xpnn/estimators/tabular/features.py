"""What the members of an ensemble read: the part of the input that needs no training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpnn.autodiff import constant
from xpnn.backend.arrays import Array
from xpnn.estimators.tabular.cells import is_gap, known_values
from xpnn.estimators.tabular.statistics import MANY_CATEGORIES
from xpnn.layers.base import BaseLayer

_FEWEST_KNOTS, _MOST_KNOTS = 64, 160
_ROWS_OF_A_LEVEL = 64
_MOST_ONE_HOT = 8
_MOST_TOKENS = 512  # of a column; every row of an embedding is updated at every step
_ROWS_OF_A_TOKEN, _ROWS_BESIDE_STATISTICS = 2, 400


class Layout(NamedTuple):
    """The columns of the features: tokens, then positions among knots, then plain inputs."""

    tokens: int
    positions: int
    plain: int
    vocabulary: int
    """How many different tokens there are."""
    knots: tuple[int, ...]
    """How many each column of positions has."""
    is_discrete: tuple[bool, ...]
    """Whether each of those has a knot at every value, and many rows for a knot."""

    def widened(self, count: int) -> "Layout":
        """With more plain inputs at the end."""
        return self._replace(plain=self.plain + count)


def knots_of(values: np.ndarray, most: int) -> np.ndarray:
    """Some of the sorted `values`, about evenly spaced in rank; or all that differ, if few do.

    A value with very many rows, such as a zero, counts for no more than one knot's share.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= most:
        return distinct
    shares = counts.astype(float)
    for _ in range(8):
        shares = np.minimum(counts, shares.sum() / most)
    ranks = np.cumsum(shares) - shares / 2
    places = np.interp(np.linspace(ranks[0], ranks[-1], most), ranks, np.arange(len(ranks)))
    return distinct[np.unique(places.round().astype(int))]


class Features(BaseLayer):
    """From cells to the columns that `Layout` describes. Each array lists columns of the cells."""

    def __init__(
        self,
        varying: np.ndarray,
        gapped: np.ndarray,
        ranked: np.ndarray,
        knots: np.ndarray,
        flagged: np.ndarray,
        levels: np.ndarray,
        embedded: np.ndarray,
        starts: np.ndarray,
        tokens: np.ndarray,
        is_discrete: np.ndarray,
    ) -> None:
        self.varying, self.gapped = varying, gapped
        self.ranked, self.knots = ranked, knots
        """Each column's knots are a row, which is filled up with the last of them."""
        self.is_discrete = is_discrete
        self.flagged, self.levels = flagged, levels
        """For each one-hot input, its column and its code."""
        self.embedded, self.starts, self.tokens = embedded, starts, tokens
        """A code's token is `tokens[start + code]`."""

    @classmethod
    def fit(cls, cells: np.ndarray, sizes: Sequence[int]) -> "Features":
        """The last columns are codes, and `sizes` says how many categories each has."""
        first_code = cells.shape[1] - len(sizes)
        most_knots = min(max(len(cells) // 192, _FEWEST_KNOTS), _MOST_KNOTS)
        varying, gapped, knots, is_discrete = [], [], {}, []
        for column in range(first_code):
            gaps = is_gap(values := np.ascontiguousarray(cells[:, column]))
            found = knots_of(known := known_values(values[~gaps]), most_knots)
            gapped += [column] * bool(gaps.any() and len(found))
            varying += [column] * (len(found) > 1)
            if len(found) > 2:
                knots[column] = found
                is_whole = np.count_nonzero(np.diff(known)) < len(found)
                is_discrete.append(is_whole and len(known) >= _ROWS_OF_A_LEVEL * len(found))
        width = max(map(len, knots.values()), default=2)
        rows = [np.pad(found, (0, width - len(found)), "edge") for found in knots.values()]

        flagged, levels, embedded, starts = [], [], [], []
        tokens, vocabulary = list[int](), 0
        for column, size in enumerate(sizes, first_code):
            codes = cells[:, column].astype(int)
            counts = np.bincount(codes[codes >= 0], minlength=size)
            if (seen := int(np.count_nonzero(counts))) <= _MOST_ONE_HOT:
                levels += np.flatnonzero(counts).tolist() * (seen > 1)
                flagged += [column] * seen * (seen > 1)
                continue
            common = np.argsort(-counts, kind="stable")[:_MOST_TOKENS]
            # With statistics, a token would let a member work out its rows' own targets.
            fewest = _ROWS_BESIDE_STATISTICS if size >= MANY_CATEGORIES else _ROWS_OF_A_TOKEN
            if not len(common := common[counts[common] >= fewest]):
                continue
            own = np.full(size + 1, vocabulary)  # the rare and the unseen share the first
            own[common + 1] += np.arange(1, len(common) + 1)
            embedded.append(column)
            starts.append(len(tokens) + 1)
            tokens += own.tolist()
            vocabulary += len(common) + 1
        lists = varying, gapped, list(knots), flagged, levels, embedded, starts, tokens
        arrays: list[np.ndarray] = [np.array(each, np.int32) for each in lists]
        arrays.insert(3, np.array(rows, np.float32).reshape(-1, width))
        arrays.append(np.array(is_discrete, bool))
        return cls(*arrays)

    @property
    def layout(self) -> Layout:
        plain = len(self.varying) + len(self.gapped) + len(self.ranked) + len(self.flagged)
        knots = tuple(((np.diff(self.knots) > 0).sum(axis=1) + 1).tolist())
        vocabulary = int(self.tokens.max(initial=-1)) + 1
        counts = len(self.embedded), len(self.ranked), max(plain, 1)
        return Layout(*counts, vocabulary, knots, tuple(self.is_discrete.tolist()))

    def forward(self, x: Array) -> Array:
        special, plain = [], []
        if len(self.embedded):
            special.append(constant(self.tokens)[x[:, self.embedded] + self.starts])
        if len(self.ranked):
            special.append(positions := self._positions(_filled(x[:, self.ranked])))
            plain.append(positions * (2 / (np.array(self.layout.knots) - 1)) - 1)
        if len(self.varying):
            z = _filled(x[:, self.varying])
            plain.append(z / np.sqrt(1 + z * z / 9))  # an outlier counts for three scales at most
        if len(self.gapped):
            plain.append(is_gap(x[:, self.gapped]).astype(float))
        if len(self.flagged):
            plain.append((x[:, self.flagged] == self.levels).astype(float))
        return np.concatenate(special + (plain or [np.zeros_like(x[:, :1])]), axis=1)

    def _positions(self, z: Array) -> Array:
        """A value a quarter of the way from knot 2 to knot 3 is at 2.25."""
        widths = np.diff(self.knots.astype(float))
        slopes = np.minimum(1 / np.where(widths > 0, widths, np.inf), 1e20)
        return np.clip((z[:, :, None] - self.knots[:, :-1]) * slopes, 0, 1).sum(axis=-1)


def _filled(numbers: Array) -> Array:
    """A gap takes the median, which is zero."""
    return np.where(is_gap(numbers), 0, numbers)
