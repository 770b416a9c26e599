"""Code that runs between epochs."""

import contextlib
import math
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from xpnn.checks import named, not_negative, positive, whole_number
from xpnn.io.atomic import Bytes, FileInUseError, PathLike, require_writable, write_atomically
from xpnn.runtime.state import Weights
from xpnn.training.history import History

if TYPE_CHECKING:
    from xpnn.network import Network

EpochFunction: TypeAlias = Callable[["Network", History], bool | None]


class Callback:
    """Override any of these. A plain function `f(net, history)` serves as `on_epoch_end`."""

    def on_train_begin(self, net: "Network", history: History) -> None:
        """`history` has a list for each thing that will be measured."""

    def on_epoch_end(self, net: "Network", history: History) -> bool | None:
        """Return True to stop training."""
        return None

    def on_train_end(self, net: "Network", history: History) -> None:
        """Not called if training raised."""

    def get_state(self) -> Any:
        """What a checkpoint should keep for it: arrays, numbers, strings, lists and dicts."""
        return None

    def set_state(self, net: "Network", state: Any) -> None:
        """Called after `on_train_begin`, when `fit` goes on with a run that was cut short."""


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
        self._name = self.monitor or default
        self._curve = named("curve to monitor", self._name, history.curves)
        self._epochs = len(self._curve)
        self._best = self._last_gain = math.inf
        self._weights: Weights | None = None
        self.best_epoch = self._waited = 0

    def on_epoch_end(self, net: "Network", history: History) -> bool:
        value = self._sign * self._curve[-1]
        self._epochs += 1
        if value < self._best:
            self._best, self.best_epoch = value, self._epochs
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

    def get_state(self) -> dict[str, Any]:
        return {
            "watching": (self._name, self._sign),
            "counts": (self._epochs, self.best_epoch, self._waited),
            "best": (self._best, self._last_gain),
            "weights": self._weights and self._weights.contents(),
        }

    def set_state(self, net: "Network", state: dict[str, Any]) -> None:
        if state["watching"] == (self._name, self._sign):
            self._epochs, self.best_epoch, self._waited = state["counts"]
            self._best, self._last_gain = state["best"]
            if state["weights"] is not None:
                self._weights = Weights(net.layers)
                self._weights.replace_contents(*state["weights"])


class Checkpoint(Callback):
    """Save the whole training state to `path`, atomically, after each epoch and at the end.

    With `every_steps` or `every_seconds` it saves that often instead, inside an epoch too. While
    another program keeps `path` from being replaced, it warns and saves to `path + ".pending"`.
    """

    _is_held = False

    def __init__(
        self, path: PathLike, *, every_steps: int | None = None, every_seconds: float | None = None
    ) -> None:
        self.path = os.fspath(path)
        self.every_steps = None if every_steps is None else whole_number("every_steps", every_steps)
        self.every_seconds = (
            None if every_seconds is None else positive("every_seconds", every_seconds)
        )

    def on_train_begin(self, net: "Network", history: History) -> None:
        require_writable(self.path)
        net._serialise()  # a layer that cannot be saved is found now, too
        self._target = os.path.abspath(os.path.expanduser(self.path))
        self._saved_at = net.steps_done, time.monotonic()
        self._is_held = False

    def on_epoch_end(self, net: "Network", history: History) -> None:
        if not (self.every_steps or self.every_seconds) or self.is_due(net.steps_done):
            self.save(net)

    def on_train_end(self, net: "Network", history: History) -> None:
        self._is_held = False  # the last save is worth another wait, and another warning
        self.save(net)

    def is_due(self, steps: int) -> bool:
        """Whether enough steps or seconds have passed."""
        last_step, last_time = self._saved_at
        return steps > last_step and (
            steps >= last_step + self.steps_until_due(last_step)
            or time.monotonic() - last_time >= (self.every_seconds or math.inf)
        )

    def steps_until_due(self, steps: int) -> int:
        """How many more steps may be taken before the next save."""
        return self.every_steps - steps % self.every_steps if self.every_steps else sys.maxsize

    def save(self, net: "Network") -> None:
        """Each checkpoint is written by this."""
        parts, pending = net._serialise(with_run=True), f"{self._target}.pending"
        try:
            write_atomically(self._target, *parts, wait=not self._is_held)
        except FileInUseError:
            self._save_aside(pending, parts, net.steps_done)
        else:
            self._is_held = False
            with contextlib.suppress(OSError):
                os.unlink(pending)
        self._saved_at = net.steps_done, time.monotonic()

    def _save_aside(self, pending: str, parts: list[Bytes], step: int) -> None:
        was_held, self._is_held = self._is_held, True
        start = (
            f"{self._target} keeps an older checkpoint, because it cannot be replaced; another "
            f"program may have it open. The checkpoint of step {step}"
        )
        try:
            write_atomically(pending, *parts, wait=not was_held)
        except OSError as error:
            warnings.warn(f"{start} is not saved: {error}", stacklevel=3)
        else:
            if not was_held:
                warnings.warn(f"{start}, and any until it is free, goes to {pending}", stacklevel=3)
