"""Noise for layers and losses.

In traced code it is new at each step, follows from the network's seed, and is the same on every
device. Anywhere else, as in a layer with its own `backward`, it comes from an unseeded generator.
"""

import numpy as np

from xpnn.backend.arrays import Array, Shape
from xpnn.tracing.tape import active


def normal(shape: int | Shape = ()) -> Array:
    """Normal noise with a mean of 0 and a deviation of 1: `mean + spread * normal(mean.shape)`."""
    return _drawn("normal", shape)


def uniform(shape: int | Shape = ()) -> Array:
    """Noise that is spread evenly between 0 and 1, and is never either."""
    return _drawn("uniform", shape)


def _drawn(name: str, shape: int | Shape) -> Array:
    if active.get() is None:
        return getattr(np.random.default_rng(), name)(size=shape)
    from xpnn.tracing import noise

    return getattr(noise, name)(np.broadcast_shapes(shape))
