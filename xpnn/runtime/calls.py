"""Predicting, scoring and single steps, for one model.

Each takes any data by a general path, which notes the shapes that it sees. A small shape that comes
often gets a call of its own, which `server`, `scorer` or `stepper` makes with almost no Python.
"""

from typing import Any

from xpnn.backend.arrays import device_of, is_torch_tensor
from xpnn.backend.devices import working_on
from xpnn.data.feeds import ArrayFeed, Feed, Match
from xpnn.metrics import MetricFunction
from xpnn.runtime import inference, reading
from xpnn.runtime.runner import Runner
from xpnn.runtime.scoring import Scorer
from xpnn.runtime.serving import Server
from xpnn.runtime.state import TrainingState
from xpnn.runtime.stepping import Stepper, take_step


class Calls:
    def __init__(self, runner: Runner, state: TrainingState) -> None:
        self.runner, self._model, self._state = runner, runner.model, state
        self.server = Server(runner.model)
        self.scorer, self.stepper = Scorer(runner), Stepper(runner, state)

    @property
    def _can_repeat(self) -> bool:
        """Whether a call is compiled from end to end, and needs no look at its data."""
        model = self._model
        is_compiled = model.device == "cpu" and self.runner.is_compiled
        return is_compiled and not (model.calls_python or model.checks_input)

    def predict(self, match: Match, x: Any, is_noisy: bool) -> Any:
        model, runner = self._model, self.runner
        with working_on(model.device):
            feed = inference.unchecked_feed(runner, x) or reading.for_outputs(model, match, x)
            destination = self._destination(x, feed)
            output = inference.predict(
                runner, reading.on_device(model, feed), destination, is_noisy
            )
        if self._can_repeat and not is_noisy:
            self.server.learn(x, output)
        return output

    def _destination(self, x: Any, feed: Feed) -> str:
        """A network on the CPU answers a CUDA tensor with NumPy, since it may have no CuPy."""
        if self._model.device != "cpu" and is_torch_tensor(x) and isinstance(feed, ArrayFeed):
            return device_of(feed.samples.x)
        return device_of(x)

    def mean_loss(self, match: Match, x: Any, y: Any, weights: Any) -> float:
        model = self._model
        with working_on(model.device):
            feed = reading.on_device(model, reading.for_loss(model, match, x, y, weights))
            loss = inference.score(self.runner, feed, {}, with_loss=True)["loss"]
        if self._can_repeat and not model.traced and weights is None:
            self.scorer.learn(x, y)
        return loss

    def measure(self, match: Match, x: Any, y: Any, metric: MetricFunction) -> float:
        model = self._model
        with working_on(model.device):
            feed = reading.on_device(model, reading.for_outputs(model, match, x, y, needs_y=True))
            return inference.score(self.runner, feed, {"": metric}, with_loss=False)[""]

    def step(self, match: Match, x: Any, y: Any) -> float:
        model = self._model
        with working_on(model.device):
            feed = reading.for_loss(model, match, x, y)
            loss = take_step(self.runner, self._state, reading.on_device(model, feed))
        if self._can_repeat and isinstance(feed, ArrayFeed):
            self.stepper.learn(x, y, feed.samples)
        return loss
