"""Keeping the ranks in step between epochs."""

import copy
import time
import zlib
from typing import TYPE_CHECKING, Any

import numpy as np

from xpnn.callbacks import Callback, Checkpoint
from xpnn.distributed.feeds import SharedFeed
from xpnn.distributed.job import job
from xpnn.runtime.model import calls_python
from xpnn.training.history import History

if TYPE_CHECKING:
    from xpnn.network import Network


class _FirstRankWrites(Checkpoint):
    """The other ranks pause where the first does, and write nothing."""

    def on_train_begin(self, net: "Network", history: History) -> None:
        self._saved_at = net.steps_done, time.monotonic()
        if job().rank == 0:
            super().on_train_begin(net, history)

    def is_due(self, steps: int) -> bool:
        is_due = super().is_due(steps)
        return job().gather(is_due)[0] if self.every_seconds else is_due

    def save(self, net: "Network") -> None:
        self._saved_at = net.steps_done, time.monotonic()
        if job().rank == 0:
            super().save(net)


def for_ranks(callback: Any) -> Any:
    """A checkpoint that suits the job. Any other callback is returned as it is."""
    if not isinstance(callback, Checkpoint):
        return callback
    twin, kind = copy.copy(callback), type(callback)
    bases = (_FirstRankWrites,) if kind is Checkpoint else (_FirstRankWrites, kind)
    twin.__class__ = type(kind.__name__, bases, {})
    return twin


class Agreement(Callback):
    """Comes last. If any rank's callback has asked to stop, all stop."""

    def on_epoch_end(self, net: "Network", history: History) -> bool:
        fit = net._fit
        assert fit is not None
        assert isinstance(fit.data, SharedFeed)
        if calls_python(net.layers, None):
            _require_same_answers(net, job().gather(min(fit.data.shapes))[0])
        return any(job().gather(fit.is_stopped))


def _require_same_answers(net: "Network", shape: tuple[int, ...]) -> None:
    """No gradient of what a user's layer trains by itself reaches the other ranks."""
    x = np.full((1, *shape), 0 if net.layers[0].takes_tokens else 0.5)
    if len(set(job().gather(zlib.crc32(net.predict(x))))) > 1:
        raise ValueError(
            "the ranks' networks have drifted apart, because a layer of yours holds values that "
            "they do not share; declare those with add_parameter"
        )
