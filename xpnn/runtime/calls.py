"""Predicting, scoring and single steps, on whatever data the user has passed."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from xpnn.backend.arrays import device_of, is_sparse, is_torch_tensor
from xpnn.backend.devices import working_on
from xpnn.data.feeds import ArrayFeed, Feed, Match
from xpnn.errors import DivergenceError
from xpnn.metrics import MetricFunction
from xpnn.runtime import inference, reading
from xpnn.runtime.auto import Demand
from xpnn.runtime.carrying import State
from xpnn.runtime.runner import Runner
from xpnn.runtime.shortcuts import Continuation, Evaluation, Prediction, Shortcuts, Step
from xpnn.runtime.sparse_prediction import SparsePrediction

Move: TypeAlias = Callable[[Demand], "Calls | None"]
"""Told of the work once its data is read. It may move the network, and give the calls there."""


def _require_one_batch(feed: Feed, state: State | None) -> None:
    if state is not None and not isinstance(state, State):
        raise TypeError(f"state must be an xpnn.State, not {type(state).__name__}")
    if state is not None and not isinstance(feed, ArrayFeed):
        raise TypeError("a state goes with one batch, as arrays in memory")


class Calls:
    """The general path. It tells `shortcuts` of each batch of arrays that it has answered."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.shortcuts, self._model = runner, Shortcuts(runner), runner.model

    def predict(self, move: Move, match: Match, x: Any, is_noisy: bool, state: State | None) -> Any:
        with working_on(self._model.device):
            feed = reading.for_outputs(
                self._model, match, x, defers_x=self.runner.is_self_contained
            )
        _require_one_batch(feed, state)
        calls, room = move(Demand(x, feed)) or self, state and state._room
        model, destination = calls._model, device_of(x)
        # A network on the CPU answers a CUDA tensor with NumPy, since it may have no CuPy.
        if model.device != "cpu" and is_torch_tensor(x) and x.is_cuda:
            destination = model.device
            if isinstance(feed, ArrayFeed) and feed.samples.touches_gpu:
                destination = device_of(feed.samples.x)
        with working_on(model.device):
            placed = reading.on_device(model, feed)
            output = inference.predict(calls.runner, placed, destination, is_noisy, state)
        if not isinstance(feed, ArrayFeed) or is_noisy or calls is not self:
            return output
        if state is None:
            self.shortcuts.note(SparsePrediction if is_sparse(x) else Prediction, feed.samples, x)
        elif type(x) is np.ndarray:
            self.shortcuts.note(Continuation, feed.samples, x, room=room)
        return output

    def mean_loss(self, move: Move, match: Match, x: Any, y: Any, weights: Any) -> float:
        with working_on(self._model.device):
            defers_x = self.runner.is_self_contained
            feed = reading.for_loss(self._model, match, x, y, weights, defers_x)
        calls = move(Demand(x, feed)) or self
        loss = calls._score(feed, {}, with_loss=True)["loss"]
        if isinstance(feed, ArrayFeed) and weights is None and calls is self:
            self.shortcuts.note(Evaluation, feed.samples, x, y)
        return loss

    def measure(self, move: Move, match: Match, x: Any, y: Any, metric: MetricFunction) -> float:
        with working_on(self._model.device):
            feed = reading.for_outputs(self._model, match, x, y, needs_y=True)
        return (move(Demand(x, feed)) or self)._score(feed, {"": metric}, with_loss=False)[""]

    def _score(
        self, feed: Feed, metrics: dict[str, MetricFunction], with_loss: bool
    ) -> dict[str, float]:
        with working_on(self._model.device):
            placed = reading.on_device(self._model, feed)
            return inference.score(self.runner, placed, metrics, with_loss)

    @np.errstate(all="ignore")
    def step(self, move: Move, match: Match, x: Any, y: Any, state: State | None) -> float:
        """It counts as a step, but as no part of an epoch."""
        with working_on(self._model.device):
            feed = reading.for_loss(self._model, match, x, y)
        if not isinstance(feed, ArrayFeed):
            raise TypeError("step takes one batch, as arrays; for a source of batches call fit")
        _require_one_batch(feed, state)
        rows = len(feed.samples)
        calls = move(Demand(x, feed, rows, epochs=None)) or self
        model, runner, clock = calls._model, calls.runner, calls.runner.state.clock
        with working_on(model.device):
            runner.follow_optimizer()
            batches, so_far, clock.loss = clock.batches, clock.loss, 0.0
            try:
                for piece in reading.on_device(model, feed).pieces(rows, None):
                    runner.train(piece, lambda: 1, lambda count: None, is_guarded=True, state=state)
                loss = float(clock.loss) / rows
            finally:
                clock.batches, clock.loss = batches, so_far
        if state is None:
            calls.shortcuts.note(Step, feed.samples, x, y)
        return loss


def finite_loss(loss: float) -> float:
    if not math.isfinite(loss):
        raise DivergenceError(
            "the loss of this step is NaN or infinite, and the weights have taken its update. "
            "Start again with a lower learning rate or a clip_norm; fit would have undone it."
        )
    return loss
