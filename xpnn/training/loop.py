"""The loop over epochs."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from xpnn.callbacks import Callback, Checkpoint
from xpnn.data.feeds import ArrayFeed, Feed
from xpnn.errors import DivergenceError
from xpnn.metrics import MetricFunction
from xpnn.runtime.inference import score
from xpnn.runtime.runner import Runner, is_lost
from xpnn.runtime.state import Run, Snapshot, Stream, TrainingState, is_users_schedule
from xpnn.training import resume
from xpnn.training.history import History
from xpnn.training.progress import Progress, make_progress

if TYPE_CHECKING:
    from xpnn.network import Network


# A snapshot costs about as much as a step, so very short epochs share one. They do so only where
# no code of the user's runs between them.
_STEPS_BETWEEN_SNAPSHOTS = 100

# Ctrl-C can land in the middle of a step, so it goes back to a snapshot too. Inside a long epoch
# one is taken for it this often, unless they would then take more than this share of the time.
_SECONDS_BETWEEN_SNAPSHOTS = 0.1
_SHARE_FOR_SNAPSHOTS = 0.005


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
    until_epoch: int | None = None

    def __post_init__(self) -> None:
        prefixes = ("",) if self.validation is None else ("", "val_")
        self.history = History(pre + name for pre in prefixes for name in ("loss", *self.metrics))
        self.epochs_before_history = self.state.clock.epochs
        self.course = self.data.batches(self.batch_size), self.batch_size, bool(self.shuffle)
        self.is_stopped = self.has_ended = self._is_in_step = self._is_saving = False
        self._thread = threading.get_ident()
        self._fallback: _Fallback | None = None
        self._checkpoints: list[Checkpoint] = []
        if self.callbacks:
            self.callbacks = resume.in_calling_order(self.callbacks)
            self._checkpoints = [hook for hook in self.callbacks if isinstance(hook, Checkpoint)]

    @property
    def is_between_steps(self) -> bool:
        """Whether the caller sees weights and a clock that agree, and will stay as they are."""
        return threading.get_ident() == self._thread and not self._is_in_step

    def run(self) -> History:
        state, history = self.state, self.history
        earlier, first_step = state.run, state.clock.steps
        self._begin(resume.continued(self, earlier))
        try:
            state.run = None
            self._epochs()
        except BaseException:
            state.clock.loss = float(state.clock.loss)
            for curve in history.curves.values():  # an epoch may be undone at its very end
                del curve[state.clock.epochs - self.epochs_before_history :]
            state.run = earlier if state.clock.steps == first_step else resume.record(self)
            raise
        self.has_ended = True
        for callback in self.callbacks:
            callback.on_train_end(self.net, history)
        if self._checkpoints or self.until_epoch is not None:
            state.run = resume.record(self)
        return history

    def _begin(self, run: Run | None) -> None:
        self._starts_afresh = run is None or run.has_ended
        if run is not None and self.until_epoch is not None:
            for name, curve in self.history.curves.items():
                curve += run.curves[name].tolist()
            self.epochs_before_history -= len(self.history.loss)
            self.is_stopped = run.stopped_short_of == self.until_epoch
        for callback in self.callbacks:
            callback.on_train_begin(self.net, self.history)
        is_done = self.is_stopped or self.state.clock.epochs >= (self.until_epoch or math.inf)
        if run is not None and (is_done or not run.has_ended):
            resume.restore_callbacks(self, run)

    def _epochs(self) -> None:
        """They are numbered within this call, or from the network's first if `until_epoch` is."""
        done = 0 if self.until_epoch is None else self.state.clock.epochs
        last, batches = self.until_epoch or self.epochs, self.course[0]
        with contextlib.closing(make_progress(self.verbose, last, batches)) as progress:
            if done and batches:
                progress.on_steps(done * batches)
            epoch, may_join = done, self._may_join_epochs()
            while epoch < last and not self.is_stopped:
                if may_join and done < epoch < last - 2:
                    losses = self._joined_epochs(last - epoch - 1)
                    may_join = len(losses) > 1
                    progress.on_steps(len(losses) * (batches or 0))
                    for loss in losses:
                        progress.on_epoch(epoch := epoch + 1, {"loss": loss})
                    continue
                epoch += 1
                scores = self._epoch(epoch, epoch == last, progress)
                progress.on_epoch(epoch, scores)
                for callback in self.callbacks:
                    answer = callback.on_epoch_end(self.net, self.history)
                    self.is_stopped |= answer is True or answer is np.True_

    def _may_join_epochs(self) -> bool:
        """Whether they are short and of equal batches, with nothing to do between them."""
        if type(self.data) is not ArrayFeed or self.device != "cpu":
            return False
        batches, rest = divmod(len(self.data.samples), self.batch_size)
        return (
            batches < _STEPS_BETWEEN_SNAPSHOTS
            and not (batches and rest)
            and not (self.callbacks or self.metrics or self.validation)
            and not is_users_schedule(self.state.optimizer.lr)
            and not self.net._current_runner().model.calls_python
        )

    def _joined_epochs(self, most: int) -> list[float]:
        """Several in one run of steps. If any diverges all are undone, for `_epoch` to report."""
        assert isinstance(self.data, ArrayFeed)
        samples, clock, before = self.data.samples, self.state.clock, self._take_snapshot()
        numbers = range(clock.epochs, clock.epochs + most)
        orders = (samples.order(self._shuffler(number)) for number in numbers)
        try:
            self._is_in_step = True
            with np.errstate(all="ignore"):
                size = min(self.batch_size, len(samples))
                losses = self._runner.train_epochs(samples, orders, size)
            if math.isfinite(sum(losses)) and before.have_stayed_finite():
                clock.epochs, clock.batches, self._fallback = clock.epochs + len(losses), 0, None
                self.history.loss.extend(losses)
            else:
                losses = []
                before.restore()
                self._take_snapshot()  # that one's clock is the network's now
            self._is_in_step = False
            return losses
        except BaseException:
            self._go_back(self._fallback.snapshot if self._fallback else before, is_failure=False)
            raise

    def _shuffler(self, epoch: int) -> "np.random.Generator | None":
        order_matters = self.course[0] != 1 or self._runner.model.calls_python
        return self.state.random(Stream.SHUFFLE, epoch) if self.shuffle and order_matters else None

    def _epoch(self, epoch: int, is_last: bool, progress: Progress) -> dict[str, float]:
        """An epoch that fails is undone, so a bad batch or a blow-up leaves no trace."""
        runner = self._runner = self.net._current_runner()  # a callback may have changed it
        if runner.model.device != self.device:
            raise RuntimeError("a network cannot change its device in the middle of fit")
        clock = self.state.clock
        if self._fallback is None:
            self._fallback = _Fallback(self._take_snapshot(), epoch, clock.steps)
        before, first_epoch, first_step = self._fallback
        self._epoch_number = epoch
        try:
            self._is_in_step = True
            if self._starts_afresh:
                self._starts_afresh = False
                self.state.restart_spent_schedule()
            runner.follow_optimizer()
            with np.errstate(all="ignore"):  # an overflow is reported once, as divergence
                loss = self._train(runner, progress)
            settles = (
                clock.steps - first_step >= _STEPS_BETWEEN_SNAPSHOTS
                or is_last
                or bool(self.callbacks or self.metrics)
                or runner.model.calls_python
                or not isinstance(self.data, ArrayFeed)
            )
            if not math.isfinite(loss) or (settles and not before.have_stayed_finite()):
                raise self._divergence(first_epoch)
            if settles:
                self._fallback = None
            scores = {"loss": loss, **self._scores(runner)}
            for name, value in scores.items():
                self.history[name].append(value)
            clock.epochs, clock.batches, clock.loss = clock.epochs + 1, 0, 0.0
            self._is_in_step = False
            return scores
        except BaseException as error:
            self._go_back(before, is_failure=isinstance(error, Exception))
            raise

    def _divergence(self, first_epoch: int) -> Exception:
        if self._fallback is not None and not self._fallback.snapshot.was_finite():
            return ValueError("the weights held NaN or infinity before this training began")
        return DivergenceError(
            f"training diverged in epoch {self._epoch_number}: the loss or the weights became NaN "
            "or infinite. Lower the learning rate, scale x and y to about unit size, or set "
            f"clip_norm. The weights are back as they were before epoch {first_epoch}."
        )

    def _go_back(self, before: Snapshot, is_failure: bool) -> None:
        """Only a failure costs the whole epoch, and a checkpoint's failure costs nothing."""
        while not self._is_saving:
            with contextlib.suppress(KeyboardInterrupt):  # a second one must not leave it half done
                if not is_failure:
                    self._recent.restore()
                if is_failure or not before.have_stayed_finite():
                    before.restore()
                return

    def _take_snapshot(self) -> Snapshot:
        start = time.monotonic()
        self._recent = Snapshot(self._runner.model.layers, self.state)
        wait = max(_SECONDS_BETWEEN_SNAPSHOTS, (time.monotonic() - start) / _SHARE_FOR_SNAPSHOTS)
        self._next_snapshot = start + wait
        return self._recent

    def _pause(self) -> int:
        """Called before each run of steps. Returns how many it may have."""
        if time.monotonic() > self._next_snapshot:
            self._take_snapshot()
        most = sys.maxsize
        for checkpoint in self._checkpoints:
            if checkpoint.is_due(self.state.clock.steps):
                assert self._fallback is not None
                if not self._fallback.snapshot.have_stayed_finite():
                    raise self._divergence(self._fallback.epoch)
                self._is_in_step, self._is_saving = False, True
                checkpoint.save(self.net)
                self._is_in_step, self._is_saving = True, False
            most = min(most, checkpoint.steps_until_due(self.state.clock.steps))
        return most

    def _train(self, runner: Runner, progress: Progress) -> float:
        """The rest of the epoch, if part of it was done on such data, and else all of it."""
        clock = self.state.clock
        if clock.course != self.course or (clock.batches and not resume.starts_anew(self.data)):
            clock.course, clock.batches, clock.loss = self.course, 0, 0.0
        to_skip, rows = clock.batches, 0
        for piece in self.data.pieces(self.batch_size, self._shuffler(clock.epochs)):
            rows += len(piece.order)
            if to_skip:
                skipped = min(to_skip, math.ceil(len(piece.order) / piece.batch_size))
                piece = piece._replace(order=piece.order[skipped * piece.batch_size :])
                to_skip -= skipped
            runner.train(piece, self._pause, progress.on_steps)
            if is_lost(clock.loss):
                break
        if to_skip:  # a loader of unknown length turned out to be another one
            clock.course = None
            return self._train(runner, progress)
        return float(clock.loss) / rows

    def _scores(self, runner: Runner) -> dict[str, float]:
        scores = score(runner, self.data, self.metrics, with_loss=False) if self.metrics else {}
        if self.validation is not None:
            held_out = score(runner, self.validation, self.metrics, with_loss=True)
            scores |= {f"val_{name}": value for name, value in held_out.items()}
        return scores
