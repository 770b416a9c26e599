"""The loop over epochs."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xpnn.callbacks import Callback
from xpnn.data.feeds import ArrayFeed, Feed
from xpnn.errors import DivergenceError
from xpnn.metrics import MetricFunction
from xpnn.training.history import History
from xpnn.training.inference import score
from xpnn.training.progress import Progress, make_progress
from xpnn.training.runner import Runner, is_lost
from xpnn.training.state import Snapshot, Stream, TrainingState

if TYPE_CHECKING:
    from xpnn.network import Network


# A snapshot costs about as much as a step, so very short epochs share one. They do so only where
# no code of the user's runs between them.
_STEPS_BETWEEN_SNAPSHOTS = 100


class _Fallback(NamedTuple):
    snapshot: Snapshot
    epoch: int
    step: int


@dataclass
class Fit:
    """One call of `Network.fit`, with its arguments checked."""

    net: "Network"
    state: TrainingState
    data: Feed
    validation: Feed | None
    epochs: int
    batch_size: int
    shuffle: bool
    metrics: Mapping[str, MetricFunction]
    callbacks: Sequence[Callback]
    verbose: bool
    device: str
    _fallback: _Fallback | None = None

    def run(self) -> History:
        prefixes = ("",) if self.validation is None else ("", "val_")
        history = History(prefix + name for prefix in prefixes for name in ("loss", *self.metrics))
        for callback in self.callbacks:
            callback.on_train_begin(self.net, history)
        batches = self.data.batches(self.batch_size)
        with contextlib.closing(make_progress(self.verbose, self.epochs, batches)) as progress:
            for epoch in range(1, self.epochs + 1):
                scores = self._epoch(epoch, progress)
                for name, value in scores.items():
                    history[name].append(value)
                progress.on_epoch(epoch, scores)
                answers = [callback.on_epoch_end(self.net, history) for callback in self.callbacks]
                if any(answer is True or answer is np.True_ for answer in answers):
                    break
        for callback in self.callbacks:
            callback.on_train_end(self.net, history)
        return history

    def _epoch(self, epoch: int, progress: Progress) -> dict[str, float]:
        """An epoch that fails is undone, so a bad batch or a blow-up leaves no trace."""
        runner = self.net._current_runner()  # a callback may have changed the network
        if runner.model.device != self.device:
            raise RuntimeError("a network cannot change its device in the middle of fit")
        if self._fallback is None:
            self._fallback = _Fallback(
                Snapshot(runner.model.layers, self.state), epoch, self.state.clock.steps
            )
        before, first_epoch, first_step = self._fallback
        try:
            if epoch == 1:
                self.state.restart_spent_schedule()
            runner.follow_optimizer()
            with np.errstate(all="ignore"):  # an overflow is reported once, as divergence
                loss = self._train(runner, progress)
            settles = (
                self.state.clock.steps - first_step >= _STEPS_BETWEEN_SNAPSHOTS
                or epoch == self.epochs
                or bool(self.callbacks or self.metrics)
                or runner.model.calls_python
                or not isinstance(self.data, ArrayFeed)
            )
            if not math.isfinite(loss) or (settles and not before.have_stayed_finite()):
                raise DivergenceError(
                    f"training diverged in epoch {epoch}: the loss or the weights became NaN or "
                    "infinite. Lower the learning rate, scale x and y to about unit size, or set "
                    f"clip_norm. The weights are back as they were before epoch {first_epoch}."
                )
            if settles:
                self._fallback = None
            return {"loss": loss, **self._scores(runner)}
        except Exception:
            before.restore()
            raise

    def _train(self, runner: Runner, progress: Progress) -> float:
        clock = self.state.clock
        random = self.state.random(Stream.SHUFFLE, clock.epochs) if self.shuffle else None
        total, rows = 0.0, 0
        for piece in self.data.pieces(self.batch_size, random):
            total += runner.train(piece, progress.on_steps)
            rows += len(piece.order)
            if is_lost(total):
                break
        clock.epochs += 1
        return float(total) / rows

    def _scores(self, runner: Runner) -> dict[str, float]:
        scores = score(runner, self.data, self.metrics, with_loss=False) if self.metrics else {}
        if self.validation is not None:
            held_out = score(runner, self.validation, self.metrics, with_loss=True)
            scores |= {f"val_{name}": value for name, value in held_out.items()}
        return scores
