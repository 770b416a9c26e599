"""Code that runs between epochs."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from xpnn.checks import named, not_negative, whole_number
from xpnn.training.history import History
from xpnn.training.state import Weights

if TYPE_CHECKING:
    from xpnn.network import Network

EpochFunction: TypeAlias = Callable[["Network", History], bool | None]


class Callback:
    """Override any of these. A plain function `f(net, history)` serves as `on_epoch_end`."""

    def on_train_begin(self, net: "Network", history: History) -> None:
        """`history` is empty, but has a list for each thing that will be measured."""

    def on_epoch_end(self, net: "Network", history: History) -> bool | None:
        """Return True to stop training."""
        return None

    def on_train_end(self, net: "Network", history: History) -> None:
        """Not called if training raised."""


class _Function(Callback):
    def __init__(self, function: EpochFunction) -> None:
        self._function = function

    def on_epoch_end(self, net: "Network", history: History) -> bool | None:
        return self._function(net, history)


def resolve_callback(callback: Callback | EpochFunction) -> Callback:
    if isinstance(callback, Callback):
        return callback
    if isinstance(callback, type) or not callable(callback):
        raise TypeError(
            f"a callback is an xpnn.Callback instance or a function(net, history), not {callback!r}"
        )
    return _Function(callback)


class EarlyStopping(Callback):
    """Stop after `patience` epochs with no gain above `min_delta`, and restore the best weights.

    It watches the validation loss, or the training loss if there is none. `monitor` names another
    curve; for one that is not a loss, higher is better unless `mode` is "min".
    """

    def __init__(
        self,
        patience: int = 5,
        *,
        min_delta: float = 0.0,
        monitor: str | None = None,
        mode: str | None = None,
    ) -> None:
        self.patience = whole_number("patience", patience, least=0)
        self.min_delta = not_negative("min_delta", min_delta)
        self.monitor = monitor
        is_loss = monitor in (None, "loss", "val_loss")
        self._sign = named("mode", mode or ("min" if is_loss else "max"), {"min": 1, "max": -1})
        self.best_epoch = 0
        """Counted from 1."""

    def on_train_begin(self, net: "Network", history: History) -> None:
        default = "val_loss" if "val_loss" in history.curves else "loss"
        self._curve = named("curve to monitor", self.monitor or default, history.curves)
        self._best = self._last_gain = math.inf
        self._weights: Weights | None = None
        self.best_epoch = self._waited = 0

    def on_epoch_end(self, net: "Network", history: History) -> bool:
        value = self._sign * self._curve[-1]
        if value < self._best:
            self._best, self.best_epoch = value, len(self._curve)
            self._weights = Weights(net.layers)
        if value < self._last_gain - self.min_delta:
            self._last_gain, self._waited = value, 0
            return False
        self._waited += 1
        return self._waited >= self.patience

    def on_train_end(self, net: "Network", history: History) -> None:
        if self._weights is not None:
            self._weights.restore()
        self._weights = None
