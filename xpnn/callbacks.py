"""The built-in callbacks."""

import contextlib
import math
import os
import sys
import time
import warnings
from typing import Any

from xpnn.backend.arrays import device_of, to_host, with_arrays_on
from xpnn.checks import named, not_negative, positive, whole_number
from xpnn.io.atomic import Bytes, FileInUseError, PathLike, require_writable, write_atomically
from xpnn.io.scratch import without_scratch
from xpnn.network import Network
from xpnn.training.callback import Callback, Saver
from xpnn.training.history import History
from xpnn.training.snapshots import Weights
from xpnn.training.stopping import EarlyStopper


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

    def on_train_begin(self, net: Network, history: History) -> None:
        default = "val_loss" if "val_loss" in history.curves else "loss"
        self._name = self.monitor or default
        self._curve = named("curve to monitor", self._name, history.curves)
        self._epochs = len(self._curve)
        self._stopper, self.best_epoch = EarlyStopper(self.min_delta, gains_add_up=True), 0

    def on_epoch_end(self, net: Network, history: History) -> bool:
        self._epochs += 1
        if self._stopper.note(self._sign * self._curve[-1], net._copy_weights):
            self.best_epoch = self._epochs
        return self._stopper.stalled_epochs >= max(self.patience, 1)

    def on_train_end(self, net: Network, history: History) -> None:
        self._stopper.restore()

    def get_state(self) -> dict[str, Any]:
        stopper = self._stopper
        return {
            "watching": (self._name, self._sign),
            "counts": (self._epochs, self.best_epoch, stopper.stalled_epochs),
            "best": (stopper.best, stopper.last_counted),
            "weights": stopper.weights and _as_arrays(stopper.weights),
        }

    def set_state(self, net: Network, state: dict[str, Any]) -> None:
        stopper = self._stopper
        if state["watching"] == (self._name, self._sign):
            self._epochs, self.best_epoch, stopper.stalled_epochs = state["counts"]
            stopper.best, stopper.last_counted = state["best"]
            stopper.weights = state["weights"] and _from_arrays(net, *state["weights"])


def _as_arrays(weights: Weights) -> tuple[list[Any], list[dict[str, Any]]]:
    """Without any batch that a user's layer was holding."""
    undeclared = [without_scratch(layer, values) for layer, values in weights.undeclared.saved]
    return list(map(to_host, weights.declared.values())), undeclared


def _from_arrays(net: Network, declared: list[Any], undeclared: list[dict[str, Any]]) -> Weights:
    weights = net._copy_weights()
    weights.declared = dict(zip(weights.declared, declared, strict=True))
    weights.undeclared.saved = [
        (layer, with_arrays_on(values, device_of(next(iter(own.values()), None))))
        for (layer, own), values in zip(weights.undeclared.saved, undeclared, strict=True)
    ]
    return weights


class Checkpoint(Saver):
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

    def on_train_begin(self, net: Network, history: History) -> None:
        if net._writes_checkpoints:
            require_writable(self.path)
            net._serialise()  # a layer that cannot be saved is found now, too
        self._target = os.path.abspath(os.path.expanduser(self.path))
        self._saved_at = net.steps_done, time.monotonic()
        self._is_held = False

    def on_epoch_end(self, net: Network, history: History) -> None:
        if not (self.every_steps or self.every_seconds) or self._is_due_now(net):
            self._save_now(net)

    def on_train_end(self, net: Network, history: History) -> None:
        self._is_held = False  # the last save is worth another wait, and another warning
        self._save_now(net)

    def _is_due_now(self, net: Network) -> bool:
        """Where ranks train together, they all go by the first one's watch."""
        is_due = self.is_due(net.steps_done)
        return net._as_on_first_rank(is_due) if self.every_seconds else is_due

    def _save_now(self, net: Network) -> None:
        if net._writes_checkpoints:
            self.save(net)
        self._saved_at = net.steps_done, time.monotonic()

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

    def save(self, net: Network) -> None:
        """Each checkpoint is written by this."""
        if not net._writes_checkpoints:
            return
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
