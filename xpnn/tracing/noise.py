"""Random numbers that are new at each step."""

import math

import numpy as np

from xpnn.backend.arrays import Shape
from xpnn.tracing.array import Traced, emit
from xpnn.tracing.tape import current


def uniform(shape: Shape) -> Traced:
    return emit("uniform", [], shape, "f", current().next_serial())


def normal(shape: Shape) -> Traced:
    """By Box and Muller's method."""
    with current().in_library():
        return np.sqrt(-2 * np.log(uniform(shape))) * np.cos(2 * math.pi * uniform(shape))
