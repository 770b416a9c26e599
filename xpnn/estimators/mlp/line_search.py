"""Moré and Thuente's line search (1994), with the settings that L-BFGS-B gives it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# A step must gain this share of what the first slope promises, and leave at most this of the slope.
_GAIN, _SLOPE_LEFT = 1e-3, 0.9
_MOST_TRIALS, _LONGEST_STEP = 20, 1e10
_LEAST_GROWTH, _MOST_GROWTH = 1.1, 4.0
_SHRINKING, _NARROWEST = 0.66, 0.1


class Trial(NamedTuple):
    """Its numbers are NumPy's, so that dividing by zero gives NaN and no error."""

    step: float
    value: float
    slope: float

    def tilted(self, slope: float) -> "Trial":
        return Trial(self.step, self.value - self.step * slope, self.slope - slope)


def _cubic(a: Trial, b: Trial) -> tuple[float, bool]:
    """Where the cubic through both is least, and whether it has a least point at all."""
    length = b.step - a.step
    bend = 3 * (a.value - b.value) / length + a.slope + b.slope
    square = bend * bend - a.slope * b.slope
    root = math.copysign(math.sqrt(max(square, 0)), length)
    return a.step + length * (root - a.slope + bend) / (2 * root - a.slope + b.slope), square > 0


def _next_step(best: Trial, new: Trial, other: Trial | None) -> float:
    """`other` is the far end of an interval from `best` that is known to hold a minimum."""
    length = new.step - best.step
    if new.value > best.value:
        cubic, _ = _cubic(best, new)
        fall = (best.value - new.value) / length
        quadratic = best.step + length / 2 * best.slope / (fall + best.slope)
        is_nearer = abs(cubic - best.step) < abs(quadratic - best.step)
        return cubic if is_nearer else (cubic + quadratic) / 2

    def distance(step: float) -> float:
        return abs(step - new.step)

    cubic, exists = _cubic(new, best)
    secant = new.step - length * new.slope / (new.slope - best.slope)
    if new.slope * best.slope < 0:
        return max(secant, cubic, key=distance)
    furthest = new.step + _MOST_GROWTH * length if other is None else other.step
    if abs(new.slope) >= abs(best.slope):
        return furthest if other is None else _cubic(new, other)[0]
    if not exists or (cubic - new.step) * length <= 0:
        cubic = furthest
    if other is not None:
        return min(secant, cubic, new.step + _SHRINKING * (furthest - new.step), key=distance)
    nearest = new.step + _LEAST_GROWTH * length if best.step else 0
    return min(max(secant, cubic, nearest), furthest)


@np.errstate(all="ignore")
def search(try_step: Callable[[float], Trial], start: Trial, step: float) -> bool:
    """Says whether the last step that it tried is one to take. `start` must slope down."""
    promise, best, other = _GAIN * start.slope, start, None
    widths, has_turned, is_stuck = [math.inf, math.inf], False, False
    for _ in range(_MOST_TRIALS):
        new = try_step(min(step, _LONGEST_STEP))
        has_gained = new.value <= start.value + new.step * promise
        is_flat = abs(new.slope) <= _SLOPE_LEFT * -start.slope
        if is_stuck or (has_gained and (is_flat or new.step == _LONGEST_STEP)):
            return True
        has_turned |= has_gained and new.slope >= 0
        # Until then, a step that is lower but not low enough is judged against the promise.
        tilt = 0 if has_turned or has_gained or new.value > best.value else promise
        low, tried = best.tilted(tilt), new.tilted(tilt)
        step = _next_step(low, tried, other and other.tilted(tilt))
        if tried.value > low.value:
            other = new
        else:
            best, other = new, best if tried.slope * low.slope < 0 else other
        if other is not None:
            near, far = sorted((best.step, other.step))
            if not math.isfinite(step):  # the function overflowed at the other end
                step = best.step + (other.step - best.step) / 10
            elif far - near >= _SHRINKING * widths[-2]:
                step = (near + far) / 2
            widths.append(far - near)
            if is_stuck := not near < step < far or far - near <= _NARROWEST * far:
                step = best.step
    return False
