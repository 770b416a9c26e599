"""The scalings of inputs and of targets: found from the first rows, and revised by later ones."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from xpnn.estimators.mlp.scaling import (
    Scaling,
    bent_scaling,
    flattened,
    parted,
    reach_of,
    straight_scaling,
    suspects,
    usable_spread,
    with_spans,
)
from xpnn.estimators.mlp.seen import Seen
from xpnn.estimators.mlp.sketch import MANY_COLUMNS, Sketch
from xpnn.estimators.mlp.tails import MARGIN, NORMAL_DECILE

# A column's scaling stays while a new one would move its scaled values less than this, on average.
_STALE = 0.25
_ROOM = 1.25  # in ranges of a target: a little more than a straight line gains up to a bound
_FLOAT64 = np.dtype(np.float64)


class Change(NamedTuple):
    """In these columns, old scaled value = (new scaled value + shift) * growth."""

    columns: np.ndarray
    growth: np.ndarray
    shift: np.ndarray
    has_woken: np.ndarray
    """Whether it was constant until now."""


def _counted(x: Any, weights: np.ndarray | None) -> tuple[Any, np.ndarray | None]:
    """The rows that have a weight, and weights of mean one."""
    if weights is None:
        return x, None
    if not weights.all():
        x, weights = x[weights > 0], weights[weights > 0]
    weights = weights / weights.max()
    return x, weights / weights.mean()


@dataclass
class InputScaler:
    scaling: Scaling
    seen: Seen | None
    """None for a scaling that never changes."""
    flat_columns: tuple[int, ...] = ()
    """Those of the first rows that needed bending, in a model that cannot have it."""

    @classmethod
    def first(
        cls, x: Any, weights: np.ndarray | None, dtype: np.dtype, bends: bool
    ) -> "InputScaler":
        """Hashed text leaves most columns empty, and all of those get the same scaling."""
        if not sparse.issparse(x):
            return cls._of_every_column(x, weights, dtype, bends)
        is_kept = np.zeros(x.shape[1], bool)
        is_kept[x.indices] = True
        if len(empty := np.flatnonzero(~is_kept)) <= max(x.shape[1] // 2, MANY_COLUMNS):
            return cls._of_every_column(x, weights, dtype, bends)
        is_kept[empty[:MANY_COLUMNS]] = True  # so that the same rows are sampled
        kept = np.flatnonzero(is_kept)
        some = cls._of_every_column(x[:, kept], weights, dtype, bends)
        twins = np.full(x.shape[1], kept.searchsorted(empty[0]))
        twins[kept] = np.arange(len(kept))
        seen = some.seen
        assert seen is not None
        seen = replace(
            seen, sketch=seen.sketch.take(twins), calm=seen.calm[:, twins], ends=seen.ends[:, twins]
        )
        return cls(some.scaling.take(twins), seen, tuple(kept[list(some.flat_columns)]))

    @classmethod
    def _of_every_column(
        cls, x: Any, weights: np.ndarray | None, dtype: np.dtype, bends: bool
    ) -> "InputScaler":
        x, weights = _counted(x, weights)
        sketch = Sketch.of(x, weights)
        scaling = straight_scaling(sketch, dtype)
        flat: tuple[int, ...] = ()
        if len(columns := np.union1d(suspects(sketch, scaling), parted(sketch, scaling))):
            whole = Sketch.of(x[:, columns], weights, samples=False)  # a sample misses rare values
            some = scaling.take(columns)
            if bends:
                some = bent_scaling(whole, some, dtype)
            else:
                flat = tuple(columns[flattened(whole, some, dtype)])
            sketch, scaling = (
                sketch.put(columns, whole),
                scaling.put(columns, with_spans(whole, some)),
            )
        return cls(scaling, Seen.first(sketch, x.shape[0], scaling.ends, scaling.bounds), flat)

    @np.errstate(over="ignore", invalid="ignore")
    def follow(
        self, x: Any, weights: np.ndarray | None, dtype: np.dtype, bends: bool
    ) -> Change | None:
        if self.seen is None:
            return None
        if (look := self.seen.add(*_counted(x, weights), self.scaling.gaps)) is None:
            return None
        columns, has_strayed, sketch = look
        old, new = self.scaling.take(columns), straight_scaling(sketch, dtype)
        new = with_spans(sketch, bent_scaling(sketch, new, dtype) if bends else new)
        moves = np.subtract(*(s.scaled(sketch.values, sketch.columns) for s in (old, new)))
        stale = np.flatnonzero(has_strayed | (sketch.mean(moves**2) > _STALE**2))
        if not len(stale):
            return None
        columns, old, new = columns[stale], old.take(stale), new.take(stale)
        self.scaling = self.scaling.put(columns, new)
        self.seen.expect(columns, new.ends, new.bounds)
        growth = np.where(old.is_constant, 1, new.spread / old.spread)
        return Change(columns, growth, -new.scaled(old.median), old.is_constant & ~new.is_constant)

    def append_zeros(self, count: int, dtype: np.dtype) -> None:
        """Columns that every row so far had a zero in."""
        self.scaling = self.scaling.beside(straight_scaling(Sketch.of(np.zeros((1, count))), dtype))
        if self.seen is not None:
            self.seen.append_zeros(count)


@dataclass
class TargetScaler:
    """scaled = (raw - centre) / spread"""

    centre: np.ndarray
    spread: np.ndarray
    is_constant: np.ndarray
    seen: Seen | None

    @classmethod
    def first(cls, y: np.ndarray, weights: np.ndarray | None, loss: str) -> "TargetScaler":
        y, weights = _counted(y, weights)
        sketch = Sketch.of(y, weights, samples=False)
        centre, spread, is_constant = _target_scale(sketch, loss)
        seen = Seen.first(sketch, len(y), sketch.ends, _bounds(sketch, spread))
        return cls(centre, spread, is_constant, seen)

    def bounds(self, is_logarithm: bool) -> np.ndarray:
        """For the scaled outputs of a row with a far input. They have the targets' sign."""
        assert self.seen is not None
        least, most = ends = self.seen.ends
        bounds = ends + np.outer([-_ROOM, _ROOM], most - least)
        has_changed_sign = [(least >= 0) & (bounds[0] <= 0), (most <= 0) & (bounds[1] >= 0)]
        scaled = (np.where(has_changed_sign, ends, bounds) - self.centre) / self.spread
        return np.log(np.maximum(scaled, np.finfo(float).tiny)) if is_logarithm else scaled

    def follow(self, y: np.ndarray, weights: np.ndarray | None, loss: str) -> Change | None:
        if self.seen is None or (look := self.seen.add(*_counted(y, weights))) is None:
            return None
        columns, _, sketch = look
        centre, spread, is_constant = _target_scale(sketch, loss)
        self.seen.expect(columns, sketch.ends, _bounds(sketch, spread))
        before, was_constant = self.spread[columns], self.is_constant[columns]
        shift = centre - self.centre[columns]
        stale = np.hypot(shift, spread - before) > _STALE * np.minimum(spread, before)
        if not (stale := stale | (was_constant != is_constant)).any():
            return None
        self.centre, self.spread = self.centre.copy(), self.spread.copy()
        self.is_constant = self.is_constant.copy()
        changed = columns[stale]
        self.centre[changed], self.spread[changed] = centre[stale], spread[stale]
        self.is_constant[changed] = is_constant[stale]
        has_woken = was_constant & ~is_constant
        return Change(changed, (spread / before)[stale], (shift / spread)[stale], has_woken[stale])


def _bounds(sketch: Sketch, spread: np.ndarray) -> np.ndarray:
    return sketch.ends + np.outer([-MARGIN, MARGIN], spread)


def _target_scale(sketch: Sketch, loss: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centre and spread that this loss measures against, and which columns are constant."""
    if loss == "poisson":
        mean = sketch.mean(sketch.values)
        return 0 * mean, np.where(mean > 0, mean, 1), np.zeros(len(mean), bool)
    centre = sketch.mean(sketch.values) if loss == "mse" else sketch.quantile(0.5)
    reach = reach_of(sketch.ends, centre)
    if loss == "mse":
        unit = np.where(reach > 0, reach, 1)  # so that no square overflows
        spread = unit * np.sqrt(
            sketch.mean(((sketch.values - sketch.each(centre)) / sketch.each(unit)) ** 2)
        )
    else:
        spread = sketch.distances(centre).quantile(0.9) / NORMAL_DECILE
    varies = (reach > 0) & (spread > 0)
    return centre, usable_spread(spread, centre, varies, _FLOAT64), ~varies
