"""Where a network with `device="auto"` does the work in hand."""

import math
from typing import Any, NamedTuple

from xpnn.backend.arrays import is_sparse, is_torch_tensor
from xpnn.backend.cuda.worth import Work, seconds_saved
from xpnn.backend.sparse import is_mostly_zeros
from xpnn.data.feeds import ArrayFeed, Feed
from xpnn.layers.dense import FCLayer
from xpnn.parameter import Parameter
from xpnn.runtime.model import Model

SECONDS_TO_START = 2.0
"""What a GPU must promise to save, to repay starting CUDA and loading its kernels."""
_SECONDS_TO_RETURN = 0.1  # to move the weights to the CPU and back, and record the calls again
_UNKNOWN_STEPS = 1000  # taken for a loop of `step`, or a stream that has no length
_ROWS_OF_A_PREDICTION = 8192
_ROWS_TO_READ_A_WEIGHT = 16  # reading one costs the CPU about as much as using it on so many rows


class Demand(NamedTuple):
    x: Any
    """As the user gave it."""
    feed: Feed
    batch_size: int | None = None
    """None for predictions."""
    epochs: int | None = 1
    """None for one call of `step`, which others will follow."""


def _seconds_saved(model: Model, demand: Demand) -> float:
    x, feed, batch_size, epochs = demand
    if is_torch_tensor(x) and x.is_cuda:
        return math.inf
    rows, skipped = batch_size or _ROWS_OF_A_PREDICTION, 0.0
    if isinstance(feed, ArrayFeed):
        if feed.samples.touches_gpu:
            return math.inf
        shape, rows = feed.samples.x_shape, min(rows, len(feed.samples))
        copied = math.prod(feed.samples.x.shape) * model.dtype.itemsize
        if is_sparse(feed.samples.x):  # its rows are sent as dense ones, in each epoch
            copied, skipped = copied * (epochs or 1), _work_on_zeros(model, feed.samples.x)
    elif (dense := model.first_dense) is not None and not model.traced:
        shape, copied = (dense.in_size,), 0
    elif model.traced and batch_size is None and not model.outlines:
        return 0  # its code has not run yet, and may turn out to need NumPy
    else:  # images or sequences of a size that is not yet known, too many to hold in memory
        return math.inf
    outline, passes = model.outline(shape), 1 if batch_size is None else 3
    weights = sum(math.prod(parameter.shape) for parameter in model.parameters)
    read = min(weights, outline.work) * _ROWS_TO_READ_A_WEIGHT
    steps = feed.batches(rows) or _UNKNOWN_STEPS
    sizes = passes * rows * outline.work + read, passes * outline.operations
    work = Work(steps, *sizes, copied, passes * rows * skipped)
    if epochs is None:
        return _UNKNOWN_STEPS * seconds_saved(work)
    return seconds_saved(work._replace(steps=steps * epochs))


def _work_on_zeros(model: Model, x: Any) -> float:
    """In one sparse row. The CPU leaves it out."""
    dense = next((layer for layer in model.layers if isinstance(layer, FCLayer)), None)
    if dense is None or dense.in_size != x.shape[1] or not is_mostly_zeros(x, needs_gradient=False):
        return 0
    return dense.out_size * (dense.in_size - x.nnz / x.shape[0])


class AutoDevice:
    """Weighs each call, and remembers enough that the network does not move at every one."""

    def __init__(self) -> None:
        self._lead = 0.0
        """On the CPU, what a GPU would have saved of late. On one, what it may yet lose."""

    def wants_gpu(self, model: Model, demand: Demand) -> bool:
        if model.calls_python or any(map(_is_held_elsewhere, model.parameters)):
            return model.device != "cpu"
        saved, is_step = _seconds_saved(model, demand), demand.epochs is None
        if model.device == "cpu":
            self._lead = max(self._lead + saved, 0)
            if self._lead < SECONDS_TO_START:
                return False
            self._lead = 0
        elif saved < 0:
            wants, self._lead = self._lead + saved >= 0, max(self._lead + saved, 0)
            return wants
        # Between a loop's steps, a few small predictions cost less than moving would.
        self._lead = _SECONDS_TO_RETURN if is_step else self._lead
        return True


def _is_held_elsewhere(parameter: Parameter) -> bool:
    """A user's edits to an array that was left behind would be lost.

    And two networks with one layer would take it from each other at every call.
    """
    return parameter.is_lent or sum(known() is not None for known in parameter.networks) > 1
