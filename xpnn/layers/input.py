"""The shape in which a network's first layer sees its input."""

import math
from collections.abc import Sequence

from xpnn.backend.arrays import Shape
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.base import BaseLayer
from xpnn.layers.dense import FCLayer
from xpnn.layers.dropout import Dropout
from xpnn.layers.tree import reachable


def first_dense(layers: Sequence[BaseLayer]) -> FCLayer | None:
    """The FCLayer that sets the input's width, if one does."""
    first = next((la for la in layers if not isinstance(la, Dropout | ActivationLayer)), None)
    return first if isinstance(first, FCLayer) else None


def input_shape(layers: Sequence[BaseLayer], given: Shape) -> Shape:
    """Of one sample."""
    size, dense = math.prod(given), first_dense(layers)
    if given[:-1] == (1,) and any(layer.takes_sequences for layer in reachable(layers)):
        return given
    if given[:-1] in ((), (1,)) or (dense is not None and dense.in_size == size != given[-1]):
        return (size,)  # a number, the textbook's (1, d), or an image for a dense layer
    return given
