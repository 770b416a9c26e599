"""Taking up a call of `fit` that was cut short, where it stopped."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from xpnn.callbacks import Callback, Checkpoint
from xpnn.data.feeds import Feed
from xpnn.layers.tree import parameters_of
from xpnn.runtime.state import Run

if TYPE_CHECKING:
    from xpnn.training.loop import Fit


def in_calling_order(callbacks: Sequence[Callback]) -> Sequence[Callback]:
    """As listed, but a checkpoint waits for the callbacks whose state it has to hold."""
    has_state = [type(callback).get_state is not Callback.get_state for callback in callbacks]
    end = max((index + 1 for index, has in enumerate(has_state) if has), default=0)
    return [*sorted(callbacks[:end], key=lambda c: isinstance(c, Checkpoint)), *callbacks[end:]]


def starts_anew(data: Feed) -> bool:
    """An iterator may have gone past the batches that were done, so none of its own are skipped."""
    try:
        data.require_rereading("resuming")
    except ValueError:
        return False
    return True


def _task(fit: "Fit") -> list[Any]:
    """If any of this differs, the earlier call's losses say nothing about this one's."""
    return [
        fit.course,
        fit.validation and fit.validation.batches(1),
        getattr(fit.net.loss, "name", None),
        list(fit.history.curves),
        [parameter.shape for parameter in parameters_of(fit.net.layers)],
    ]


def record(fit: "Fit") -> Run:
    states = [(type(callback).__name__, callback.get_state()) for callback in fit.callbacks]
    # Epochs that were undone may be in the history.
    kept = fit.state.clock.epochs - fit.epochs_before_history
    return Run(
        task=_task(fit),
        curves={name: np.array(curve[:kept], float) for name, curve in fit.history.curves.items()},
        callbacks=[(name, state) for name, state in states if state is not None],
        stopped_short_of=fit.until_epoch if fit.is_stopped else None,
        has_ended=fit.has_ended,
    )


def continued(fit: "Fit", run: Run | None) -> Run | None:
    """The earlier call, if this one goes on with it."""
    if run is None or run.task != _task(fit) or (run.has_ended and fit.until_epoch is None):
        return None
    return run


def restore_callbacks(fit: "Fit", run: Run) -> None:
    states = list(run.callbacks)
    for callback in fit.callbacks:
        names = [name for name, _ in states]
        if (name := type(callback).__name__) in names:
            callback.set_state(fit.net, states.pop(names.index(name))[1])
