"""What the loop asks of code that runs between epochs. `net` is the `Network` being trained."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xpnn.training.history import History

EpochFunction: TypeAlias = Callable[[Any, History], bool | None]


class Callback:
    """Override any of these. A plain function `f(net, history)` serves as `on_epoch_end`."""

    def on_train_begin(self, net: Any, history: History) -> None:
        """`history` has a list for each thing that will be measured."""

    def on_epoch_end(self, net: Any, history: History) -> bool | None:
        """Return True to stop training."""
        return None

    def on_train_end(self, net: Any, history: History) -> None:
        """Not called if training raised."""

    def get_state(self) -> Any:
        """What a checkpoint should keep for it: arrays, numbers, strings, lists and dicts."""
        return None

    def set_state(self, net: Any, state: Any) -> None:
        """Called after `on_train_begin`, when `fit` goes on with a run that was cut short."""


class Saver(Callback):
    """One that saves the network, and may do so between any two runs of steps."""

    def steps_until_due(self, steps: int) -> int:
        """How many more steps may be taken before the next save."""
        raise NotImplementedError

    def _is_due_now(self, net: Any) -> bool:
        raise NotImplementedError

    def _save_now(self, net: Any) -> None:
        raise NotImplementedError


class _Function(Callback):
    def __init__(self, function: EpochFunction) -> None:
        self._function = function

    def on_epoch_end(self, net: Any, history: History) -> bool | None:
        return self._function(net, history)


def _resolved(callback: Callback | EpochFunction) -> Callback:
    if isinstance(callback, Callback):
        return callback
    if isinstance(callback, type) or not callable(callback):
        raise TypeError(
            f"a callback is an xpnn.Callback instance or a function(net, history), not {callback!r}"
        )
    return _Function(callback)


def resolve_callbacks(given: Any) -> Sequence[Callback]:
    """In their order, but a saver waits for the callbacks whose state it has to hold."""
    is_one = isinstance(given, Callback) or callable(given)
    callbacks = [_resolved(one) for one in ([given] if is_one else given or ())]
    has_state = [type(callback).get_state is not Callback.get_state for callback in callbacks]
    end = max((index + 1 for index, has in enumerate(has_state) if has), default=0)
    return [*sorted(callbacks[:end], key=lambda one: isinstance(one, Saver)), *callbacks[end:]]
