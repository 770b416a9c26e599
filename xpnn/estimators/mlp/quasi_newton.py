"""L-BFGS. It takes the steps of SciPy's L-BFGS-B, which is slowed by its provision for bounds."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xpnn.estimators.mlp.line_search import Trial, search

Function: TypeAlias = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""Gives its value, and its gradient in a new array."""

_PAIRS = 10
_EPSILON = float(np.finfo(np.float64).eps)


def dot(rows: np.ndarray, vector: np.ndarray) -> Any:
    """Not by BLAS, whose threads would go on spinning against the engine's."""
    return np.einsum("...i,i", rows, vector)


class Point(NamedTuple):
    x: np.ndarray
    value: float
    gradient: np.ndarray


class _Curvature:
    """The inverse Hessian in the compact form of Byrd, Nocedal and Schnabel (1994).

    It is made of the last few steps s and their changes of gradient y. A new pair takes the place
    of the oldest.
    """

    def __init__(self, size: int) -> None:
        self.count, self._scale = 0, 1.0
        self._rows = np.empty((2 * _PAIRS, size))  # s and y by turns
        self._sy, self._yy = np.zeros(_PAIRS), np.zeros((_PAIRS, _PAIRS))
        self._inverse = np.zeros((_PAIRS, _PAIRS))  # of the triangle s[i] @ y[j], i no later than j

    def learn(self, before: Point, after: Point) -> None:
        new, self.count = self.count % _PAIRS, self.count + 1
        held = min(self.count, _PAIRS)
        np.subtract(after.x, before.x, out=self._rows[2 * new])
        change = np.subtract(after.gradient, before.gradient, out=self._rows[2 * new + 1])
        sy, yy = dot(self._rows[: 2 * held], change).reshape(held, 2).T
        self._sy[new], self._scale = sy[new], sy[new] / yy[new]
        self._yy[new, :held] = self._yy[:held, new] = yy
        inverse = self._inverse[:held, :held]
        inverse[new] = inverse[:, new] = 0
        inverse[:, new] = inverse @ sy / -sy[new]
        inverse[new, new] = 1 / sy[new]

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        if not (held := min(self.count, _PAIRS)):
            return -gradient
        rows, inverse, scale = self._rows[: 2 * held], self._inverse[:held, :held], self._scale
        sg, yg = dot(rows, gradient).reshape(held, 2).T
        by_y = inverse @ sg
        by_s = (yg - self._yy[:held, :held] @ by_y - self._sy[:held] / scale * by_y) @ inverse
        direction = dot(rows.T, np.array([by_s, by_y]).T.ravel())
        direction -= gradient
        direction *= scale
        return direction


def _advance(
    function: Function, start: Point, direction: np.ndarray, step: float
) -> tuple[Point, bool] | None:
    """The next point, if there is one, and whether the function curves up on the way to it."""
    point = start
    first = last = Trial(np.float64(0), np.float64(start.value), dot(start.gradient, direction))

    def try_step(step: float) -> Trial:
        nonlocal point, last
        x = step * direction
        x += start.x
        point = Point(x, *function(x))
        slope = dot(point.gradient, direction)
        is_finite = math.isfinite(point.value + slope)
        last = Trial(np.float64(step), np.float64(point.value if is_finite else np.inf), slope)
        return last

    if not (first.slope < 0 and search(try_step, first, step)):
        return None
    return point, last.slope - first.slope > _EPSILON * -first.slope


def descend(function: Function, point: Point) -> Iterator[Point]:
    """Each iteration's result. It ends only if no step straight downhill will do."""
    curvature, is_first = _Curvature(len(point.x)), True
    while True:
        with np.errstate(all="ignore"):
            direction = curvature.direction(point.gradient)
            step = dot(direction, direction) ** -0.5 if is_first else 1.0
            found = _advance(function, point, direction, step)
        if found is None:
            if not curvature.count:
                return
            curvature.count = 0
            continue
        before, (point, curves_up), is_first = point, found, False
        yield point
        if curves_up:
            with np.errstate(all="ignore"):
                curvature.learn(before, point)
