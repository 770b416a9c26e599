"""One update at a time, on a batch that the caller has in hand."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from xpnn.data.feeds import ArrayFeed, Feed
from xpnn.data.fields import Packed
from xpnn.data.samples import Samples
from xpnn.errors import DivergenceError
from xpnn.runtime.runner import Runner
from xpnn.runtime.serving import Lanes
from xpnn.runtime.state import TrainingState, is_users_schedule

_MOST_ELEMENTS = 1 << 13  # of x and y; with more, copying them costs what the usual checks do
_STEPS_PLANNED = 256
_LARGEST_SQUARE = 2.0**48  # whole numbers up to its root are exact in float32


def _checked_loss(loss: float) -> float:
    if not math.isfinite(loss):
        raise DivergenceError(
            "the loss of this step is NaN or infinite, and the weights have taken its update. "
            "Start again with a lower learning rate or a clip_norm; fit would have undone it."
        )
    return loss


def take_step(runner: Runner, state: TrainingState, feed: Feed) -> float:
    """It counts as a step, but as no part of an epoch."""
    if not isinstance(feed.origin, ArrayFeed):
        raise TypeError("step takes one batch, as arrays; for a source of batches call fit")
    clock, rows = state.clock, len(feed.origin.samples)
    runner.follow_optimizer()
    batches, so_far, clock.loss = clock.batches, clock.loss, 0.0
    try:
        with np.errstate(all="ignore"):
            for piece in feed.pieces(rows, None):
                runner.train(piece, lambda: 1, lambda count: None, is_guarded=True)
        return _checked_loss(float(clock.loss) / rows)
    finally:
        clock.batches, clock.loss = batches, so_far


class _Lane:
    """The same step, bound for good to arrays of its own, with its coefficients filled in ahead."""

    def __init__(self, runner: Runner, state: TrainingState, samples: Samples) -> None:
        self._runner, self._state = runner, state
        rows, sizes = len(samples), [matrix.size for matrix in samples.matrices]
        self._flat = np.zeros(sum(sizes), runner.model.dtype)
        x, y = (part.reshape(rows, -1) for part in np.split(self._flat, sizes[:1]))
        self._samples = Samples(x, samples.x_shape, y, samples.y_shape, y_kind=samples.y_kind)
        self._x, self._y = _places(x, samples.x_shape), _places(y, samples.y_shape)
        self._layout = runner.training_layout(self._samples, rows, is_guarded=True)
        self._step, self._slots = runner.new_step(self._layout), state.slots
        self._step.indices[:, :, 0] = np.arange(rows)
        self._step.bind(self._samples)
        self._losses = self._step.losses.reshape(self._step.capacity, -1)
        self._ones = np.ones(self._losses.shape[1], self._flat.dtype)
        loss, output_shape = runner.model.loss, runner.model.shapes(samples.x_shape)[-1]
        assert loss is not None
        self._targets = y.reshape(-1)
        self._limits = loss.target_limits(samples.y_kind, samples.y_shape, output_shape)
        self._first = self._stop = 0
        self._settings: dict[str, Any] = {}

    def _plan_ahead(self) -> bool:
        """False if the optimizer now needs another recording."""
        runner, state = self._runner, self._state
        state.optimizer.__post_init__()
        runner.follow_optimizer()
        layout = runner.training_layout(self._samples, len(self._samples), is_guarded=True)
        if state.slots is not self._slots or layout != self._layout:
            return False
        count = 1 if is_users_schedule(state.optimizer.lr) else _STEPS_PLANNED
        count = min(count, self._step.capacity)
        runner.fill_tables(self._step, count)
        self._first, self._stop = state.clock.steps, state.clock.steps + count
        self._settings = dict(vars(state.optimizer))
        self._epoch = type(state.optimizer), state.clock.rule_start, state.clock.schedule_start
        self._step.bind(self._samples)  # the limit on threads may have changed
        return True

    def step(self, x: Any, y: Any) -> float | None:
        """None if anything is amiss, and nothing has been done."""
        state, step = self._state, self._step
        clock, optimizer = state.clock, state.optimizer
        is_planned = (
            self._first <= clock.steps < self._stop
            and state.slots is self._slots
            and vars(optimizer) == self._settings
            and (type(optimizer), clock.rule_start, clock.schedule_start) == self._epoch
        )
        if not (is_planned or self._plan_ahead()) or not self._runner.model.still_has(step.trace):
            return None
        for given, places in ((x, self._x), (y, self._y)):
            for name, place in places:
                place[...] = given if name is None else given[name]
        if not self._flat.dot(self._flat) < _LARGEST_SQUARE or not self._has_valid_targets():
            return None
        row = clock.steps - self._first
        step.run_one(row)
        clock.steps += 1
        return _checked_loss(float(self._losses[row].dot(self._ones)))

    def _has_valid_targets(self) -> bool:
        if self._limits is not None:
            (low, high), y = self._limits, self._targets
            return low == -math.inf or low <= y[y.argmin()] <= y[y.argmax()] <= high
        try:
            self._runner.model.check_targets(self._samples)
        except ValueError:
            return False
        return True


def _places(matrix: np.ndarray, shape: Any) -> list[tuple[Any, np.ndarray]]:
    """Where each of the caller's arrays is copied to, by name."""
    if isinstance(shape, Packed):
        return list(zip((field.name for field in shape.fields), shape.views(matrix), strict=True))
    return [(None, matrix.reshape(len(matrix), *shape))]


def _key(value: Any) -> Hashable:
    if type(value) is np.ndarray:
        return value.shape, value.dtype
    if type(value) is dict:
        return tuple([(name, _key(part)) for name, part in value.items()])
    return None if value is None else object()


class Stepper:
    """Takes steps on shapes of batch that it has seen before, with little but the compiled call."""

    def __init__(self, runner: Runner, state: TrainingState) -> None:
        self.runner, self._state = runner, state
        self._lanes: Lanes[_Lane] = Lanes()

    def answer(self, x: Any, y: Any, layers: list[Any], loss: object) -> float | None:
        """None for anything unusual, which the general path then deals with."""
        model, key = self.runner.model, (_key(x), _key(y))
        if (lane := self._lanes.get(key)) is None:
            return None
        if loss is model.loss and model.is_untouched(layers):
            with np.errstate(all="ignore"):
                if (result := lane.step(x, y)) is not None:
                    return result
            del self._lanes[key]
        return None

    def learn(self, x: Any, y: Any, samples: Samples) -> None:
        """Note a step that the general path took."""
        key = _key(x), _key(y)
        is_plain = key == (_key(x), _key(y))
        if is_plain and sum(matrix.size for matrix in samples.matrices) <= _MOST_ELEMENTS:
            self._lanes.count(key, lambda: _Lane(self.runner, self._state, samples))
