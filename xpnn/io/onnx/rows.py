"""From traces at a few numbers of rows to a guess at the trace for any number."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfit, polyval

from xpnn.io.onnx.listing import Listing, Step, is_close


class Formula(NamedTuple):
    """scale * polynomial(rows) ** power, for each element of an array."""

    coefficients: np.ndarray
    """Whole numbers, with the lowest degree first."""
    power: float = 1
    scale: np.ndarray | None = None

    def at(self, rows: int) -> np.ndarray:
        whole = np.asarray(polyval(rows, self.coefficients.astype(float)))
        return whole**self.power * (1 if self.scale is None else self.scale)


class Ramp(NamedTuple):
    """A constant with axes that follow the rows, along each of which it rises evenly, if at all."""

    corner: np.ndarray | Formula
    slopes: dict[int, np.ndarray | Formula]
    """By axis."""


class Unfollowed(Exception):
    """No formula gives these numbers. Its argument is their step, where that is known."""


def generalised(listings: dict[int, Listing]) -> Listing:
    """With a `Formula` or a `Ramp` wherever they differ. It holds only where it is then checked."""
    counts, (first, *others) = list(listings), listings.values()
    if any(len(other.steps) != len(first.steps) for other in others):
        raise Unfollowed(None)
    steps = []
    for versions in zip(*(listing.steps for listing in listings.values()), strict=True):
        try:
            steps.append(_general_step(counts, versions))
        except Unfollowed:
            raise Unfollowed(versions[0]) from None
    return Listing(steps, first.outputs)


def _general_step(counts: list[int], versions: Sequence[Step]) -> Step:
    step = versions[0]
    if len({(one.op, one.args, len(one.shape)) for one in versions}) > 1:
        raise Unfollowed
    shape, numbers = _fitted(counts, [one.shape for one in versions]), [v.numbers for v in versions]
    if step.numbers is None:
        return step._replace(shape=shape)
    axes = np.flatnonzero(np.ptp([array.shape for array in numbers], axis=0)).tolist()
    fitted = _ramp(counts, numbers, axes) if axes else _fitted(counts, numbers)
    return step._replace(shape=shape, numbers=fitted)


def _fitted(counts: list[int], samples: list[np.ndarray]) -> np.ndarray | Formula:
    first = samples[0]
    if all(np.array_equal(first, sample, equal_nan=True) for sample in samples):
        return first
    is_whole = first.dtype.kind != "f"
    guesses = []
    for power in (1,) if is_whole else (1, -1, 0.5, -0.5):
        bases = np.reshape(samples, (len(counts), -1)).astype(float) ** (1 / power)
        for degree in (1, 2) if np.isfinite(bases).all() else ():
            whole = np.rint(polyfit(counts, bases, degree)).astype(np.int64)
            guesses.append(Formula(whole.reshape(-1, *first.shape), power))
        if not is_whole:
            guesses.append(Formula(np.array([0, 1]), power, first / np.float64(counts[0]) ** power))
    for guess in guesses:
        if all(map(is_close, map(guess.at, counts), samples)):
            return guess
    raise Unfollowed


def _ramp(counts: list[int], samples: list[np.ndarray], axes: list[int]) -> Ramp:
    def end(array: np.ndarray, far_along: int | None = None) -> np.ndarray:
        for axis in axes:
            array = array.take([-(axis == far_along)], axis)
        return array

    def slope(array: np.ndarray, axis: int) -> np.ndarray:
        first, last = end(array), end(array, axis)
        return np.where(first == last, 0, (last - first) / (array.shape[axis] - 1)).astype(
            last.dtype
        )

    slopes = {axis: [slope(array, axis) for array in samples] for axis in axes}
    fitted = {axis: _fitted(counts, found) for axis, found in slopes.items() if np.any(found)}
    return Ramp(_fitted(counts, list(map(end, samples))), fitted)


def _at(numbers: Any, rows: int) -> Any:
    return numbers.at(rows) if isinstance(numbers, Formula) else numbers


def shape_at(step: Step, rows: int) -> np.ndarray:
    return _at(step.shape, rows).astype(np.int64)


def specialised(general: Listing, rows: int) -> Listing:
    steps = []
    for step in general.steps:
        shape, numbers = shape_at(step, rows), _at(step.numbers, rows)
        if isinstance(numbers, Ramp):
            places, values = np.indices(shape.tolist(), sparse=True), _at(numbers.corner, rows)
            for axis, slope in numbers.slopes.items():
                values = values + places[axis] * _at(slope, rows)
            numbers = np.broadcast_to(values, shape)
        steps.append(step._replace(shape=shape, numbers=numbers))
    return Listing(steps, general.outputs)
