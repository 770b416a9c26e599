"""The loss over all the rows and its gradient, for parameters that are given as one vector."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from xpnn.backend.arrays import is_sparse
from xpnn.backend.devices import working_on
from xpnn.backend.sparse import is_sparse_enough
from xpnn.estimators.mlp.model import ScaledModel, Weights
from xpnn.estimators.mlp.objective import Rows
from xpnn.runtime import reading
from xpnn.runtime.auto import Demand

Gradient: TypeAlias = Callable[[Weights], tuple[float, Weights]]
"""The loss at these weights, and if that is finite, its gradient by each."""

# Batches of this size stay in cache. A last, shorter one needs a recording of its own, which few
# rows would not repay.
_BATCH_ROWS, _ROWS_IN_ONE_BATCH = 256, 1024
_SPARSE_BATCH_ROWS = 8192  # such rows cost little beside the pass over the weights after a batch
_USUAL_PASSES = 100  # by which "auto" weighs a fit


class Packing:
    """A vector holds the matrices, then the biases."""

    def __init__(self, sizes: list[int]) -> None:
        self._shapes = list(pairwise(sizes))
        ends = [0, *accumulate([*map(math.prod, self._shapes), *sizes[1:]])]
        self._spans = [slice(*pair) for pair in pairwise(ends)]
        self.matrices = slice(ends[len(self._shapes)])

    def pack(self, weights: Weights) -> np.ndarray:
        matrices, biases = zip(*weights, strict=True)
        return np.concatenate([array.ravel() for array in matrices + biases], dtype=np.float64)

    def views(self, vector: np.ndarray) -> Weights:
        parts, count = [vector[span] for span in self._spans], len(self._shapes)
        return [(parts[i].reshape(self._shapes[i]), parts[count + i]) for i in range(count)]


def gradient_for(model: ScaledModel, rows: Rows) -> Gradient:
    """The rows are checked and placed once."""
    net, x, count = model.net, model.for_training(rows.x), len(rows.y)
    batch_size = count if count <= _ROWS_IN_ONE_BATCH else _BATCH_ROWS
    with working_on(net.device):
        feed = reading.for_loss(net._current_runner().model, net.columns.matched, x, rows.y)
    net._move_for(Demand(x, feed, batch_size, _USUAL_PASSES))
    runner, device = net._current_runner(), net.device
    if device == "cpu" and is_sparse(x) and is_sparse_enough(x):
        batch_size = min(count, _SPARSE_BATCH_ROWS)
    with working_on(device):
        feed = reading.on_device(runner.model, feed, is_reused=True)

    @np.errstate(all="ignore")
    def gradient(weights: Weights) -> tuple[float, Weights]:
        model.set_weights(weights)
        with working_on(device):
            loss, found = runner.gradients(feed, batch_size)
        for total in found.values():
            total /= count
        pairs = (layer._parameters.values() for layer in model.dense)
        return loss / count, [(found[matrix], found[bias]) for matrix, bias in pairs]

    return gradient
