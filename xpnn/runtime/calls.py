"""Predicting, scoring and single steps, on whatever data the user has passed."""

import math
from typing import Any

import numpy as np

from xpnn.backend.arrays import device_of, is_torch_tensor
from xpnn.backend.devices import working_on
from xpnn.data.feeds import ArrayFeed, Match
from xpnn.errors import DivergenceError
from xpnn.metrics import MetricFunction
from xpnn.runtime import inference, reading
from xpnn.runtime.runner import Runner
from xpnn.runtime.shortcuts import Evaluation, Prediction, Shortcuts, Step


class Calls:
    """The general path. It tells `shortcuts` of each batch of arrays that it has answered."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.shortcuts, self._model = runner, Shortcuts(runner), runner.model

    def predict(self, match: Match, x: Any, is_noisy: bool) -> Any:
        model, runner = self._model, self.runner
        with working_on(model.device):
            feed = reading.for_outputs(model, match, x, defers_x=runner.is_self_contained)
            destination = device_of(x)
            # A network on the CPU answers a CUDA tensor with NumPy, since it may have no CuPy.
            if model.device != "cpu" and is_torch_tensor(x) and isinstance(feed, ArrayFeed):
                destination = device_of(feed.samples.x)
            placed = reading.on_device(model, feed)
            output = inference.predict(runner, placed, destination, is_noisy)
        if isinstance(feed, ArrayFeed) and not is_noisy:
            self.shortcuts.note(Prediction, feed.samples, x)
        return output

    def mean_loss(self, match: Match, x: Any, y: Any, weights: Any) -> float:
        model, runner = self._model, self.runner
        with working_on(model.device):
            feed = reading.for_loss(model, match, x, y, weights, runner.is_self_contained)
            scores = inference.score(runner, reading.on_device(model, feed), {}, with_loss=True)
        if isinstance(feed, ArrayFeed) and weights is None:
            self.shortcuts.note(Evaluation, feed.samples, x, y)
        return scores["loss"]

    def measure(self, match: Match, x: Any, y: Any, metric: MetricFunction) -> float:
        model = self._model
        with working_on(model.device):
            feed = reading.on_device(model, reading.for_outputs(model, match, x, y, needs_y=True))
            return inference.score(self.runner, feed, {"": metric}, with_loss=False)[""]

    @np.errstate(all="ignore")
    def step(self, match: Match, x: Any, y: Any) -> float:
        """It counts as a step, but as no part of an epoch."""
        model, runner, clock = self._model, self.runner, self.runner.state.clock
        with working_on(model.device):
            feed = reading.for_loss(model, match, x, y)
            if not isinstance(feed, ArrayFeed):
                raise TypeError("step takes one batch, as arrays; for a source of batches call fit")
            runner.follow_optimizer()
            rows, batches, so_far, clock.loss = len(feed.samples), clock.batches, clock.loss, 0.0
            try:
                for piece in reading.on_device(model, feed).pieces(rows, None):
                    runner.train(piece, lambda: 1, lambda count: None, is_guarded=True)
                loss = float(clock.loss) / rows
            finally:
                clock.batches, clock.loss = batches, so_far
        self.shortcuts.note(Step, feed.samples, x, y)
        return loss


def finite_loss(loss: float) -> float:
    if not math.isfinite(loss):
        raise DivergenceError(
            "the loss of this step is NaN or infinite, and the weights have taken its update. "
            "Start again with a lower learning rate or a clip_norm; fit would have undone it."
        )
    return loss
