"""The loop over epochs."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xpnn.backend.arrays import lies_on_gpu
from xpnn.data.feeds import ArrayFeed, Feed, Piece
from xpnn.errors import DivergenceError
from xpnn.metrics import MetricFunction
from xpnn.runtime.inference import score
from xpnn.runtime.runner import Runner, is_lost
from xpnn.runtime.state import Run, Stream, is_users_schedule
from xpnn.training.callback import Callback, Saver
from xpnn.training.history import History
from xpnn.training.progress import Progress, make_progress
from xpnn.training.snapshots import Rollback, is_finite

# A snapshot costs about as much as a step, so very short epochs have one between them. They do so
# only where no code of the user's runs in the meantime.
_STEPS_BETWEEN_SNAPSHOTS = 100


@dataclass
class Fit:
    """One call of `Network.fit`, with its arguments checked."""

    net: Any
    """What callbacks are given."""
    current_runner: Callable[[], Runner]
    """Asked before each epoch, since a callback may have edited the network."""
    data: Feed
    validation: Feed | None
    epochs: int
    until_epoch: int | None
    batch_size: int
    shuffle: bool
    metrics: Mapping[str, MetricFunction]
    callbacks: Sequence[Callback]
    verbose: bool

    def __post_init__(self) -> None:
        self._runner = self.current_runner()
        self._state, self._device = self._runner.state, self._runner.model.device
        prefixes = ("",) if self.validation is None else ("", "val_")
        self._history = History(pre + name for pre in prefixes for name in ("loss", *self.metrics))
        self._epochs_before_history = self._state.clock.epochs
        # Epochs are numbered within this call, or from the network's first if `until_epoch` is.
        self._epochs_before_first = 0 if self.until_epoch else self._state.clock.epochs
        self._batching = self.data.batches(self.batch_size), self.batch_size, bool(self.shuffle)
        self._savers = [one for one in self.callbacks if isinstance(one, Saver)]
        self._rollback, self._thread = Rollback(self._state), threading.get_ident()
        self._starts_afresh = True
        self._shuffled: dict[int, list[Piece]] = {}
        self._is_stopped = self._has_ended = self._is_in_step = self._is_saving = False

    @property
    def is_between_steps(self) -> bool:
        """Whether the caller sees weights and a clock that agree, and will stay as they are."""
        return threading.get_ident() == self._thread and not self._is_in_step

    @property
    def _epochs_done(self) -> int:
        return self._state.clock.epochs - self._epochs_before_first

    def run(self) -> History:
        state, history = self._state, self._history
        earlier, first_step = state.run, state.clock.steps
        self._begin(earlier)
        try:
            state.run = None
            self._all_epochs(self.until_epoch or self.epochs)
        except BaseException as error:
            # A failure costs the whole epoch, Ctrl-C a moment, and a failed checkpoint nothing.
            if not self._is_saving:
                self._rollback.undo(keeps_recent=not isinstance(error, Exception))
            state.clock.loss = float(state.clock.loss)
            for curve in history.curves.values():
                del curve[state.clock.epochs - self._epochs_before_history :]
            state.run = earlier if state.clock.steps == first_step else self.record()
            raise
        self._has_ended = True
        for callback in self.callbacks:
            callback.on_train_end(self.net, history)
        if self._savers or self.until_epoch is not None:
            state.run = self.record()
        return history

    def _all_epochs(self, last: int) -> None:
        batches, self._may_join = self._batching[0], self._can_join_epochs()
        with contextlib.closing(make_progress(self.verbose, last, batches)) as progress:
            if self._epochs_done and batches:
                progress.on_steps(self._epochs_done * batches)
            while (done := self._epochs_done) < last and not self._is_stopped:
                for number, scores in enumerate(self._advance(last - done, progress), done + 1):
                    progress.on_epoch(number, scores)
                for callback in self.callbacks:
                    answer = callback.on_epoch_end(self.net, self._history)
                    self._is_stopped |= answer is True or answer is np.True_
                self._is_stopped = any(self.data.gathered(self._is_stopped))

    def _advance(self, most: int, progress: Progress) -> list[dict[str, float]]:
        """One epoch, or several short ones in one run of steps. Returns the scores of each."""
        runner = self._runner = self.current_runner()
        if runner.model.device != self._device:
            raise RuntimeError("a network cannot change its device in the middle of fit")
        state, clock, rollback = self._state, self._state.clock, self._rollback
        rollback.begin(runner.model)
        self._is_in_step = True
        if self._starts_afresh:
            state.restart_spent_schedule()
        runner.follow_optimizer()
        with np.errstate(all="ignore"):  # an overflow is reported once, as divergence
            joined = self._train_joined(most, progress) if self._may_join and most > 1 else []
            losses = joined or [self._train(progress)]
        commits = (
            clock.steps - rollback.first_step >= _STEPS_BETWEEN_SNAPSHOTS
            or most == 1
            or self._may_join
            or bool(self.callbacks or self.metrics)
            or runner.model.calls_python
            or not isinstance(self.data, ArrayFeed)
        )
        is_sound = rollback.is_finite() if commits else True
        if self._device != "cpu":
            losses, is_sound = [self._wait_for(losses[0], is_sound, most > 1)], True
        if not (math.isfinite(sum(losses)) and is_sound):
            if not joined:
                raise self._divergence()
            rollback.undo()  # and find the epoch by taking them one by one
            self._may_join = False
            return []
        others = self._scores()
        scores = [{"loss": loss, **others} for loss in losses]
        self._history.loss.extend(losses)
        for name, value in others.items():
            self._history[name].append(value)
        clock.epochs, clock.batches, clock.loss = clock.epochs + len(losses), 0, 0.0
        if commits:
            rollback.commit()
        self._is_in_step = self._starts_afresh = False
        return scores

    def _wait_for(self, loss: Any, is_sound: Any, has_next: bool) -> float:
        """An epoch's one wait for a GPU, before which the host shuffles the next epoch's rows."""
        if has_next and type(self.data) is ArrayFeed:
            shuffler = self._shuffler(epoch := self._state.clock.epochs + 1)
            self._shuffled = {epoch: list(self.data.pieces(self.batch_size, shuffler))}
        if lies_on_gpu(is_sound):
            return float(np.where(is_sound, loss, math.nan))
        return float(loss) if is_sound else math.nan

    def _train(self, progress: Progress) -> Any:
        """The rest of the epoch, if part of it was done on such data, and else all of it.

        Returns the mean loss: a float, or on a GPU one that may not be ready.
        """
        clock = self._state.clock
        if clock.batching != self._batching or (clock.batches and not self.data.can_reread):
            clock.batching, clock.batches, clock.loss = self._batching, 0, 0.0
        to_skip, rows = clock.batches, 0
        ready = self._shuffled.pop(clock.epochs, None)
        for piece in ready or self.data.pieces(self.batch_size, self._shuffler(clock.epochs)):
            rows += len(piece.order)
            if to_skip:
                skipped = min(to_skip, math.ceil(len(piece.order) / piece.batch_size))
                piece = piece._replace(order=piece.order[skipped * piece.batch_size :])
                to_skip -= skipped
            self._runner.train(piece, self._pause, progress.on_steps)
            if is_lost(clock.loss):
                break
        if to_skip:  # a loader of unknown length turned out to be another one
            clock.batching = None
            return self._train(progress)
        return clock.loss / rows

    def _can_join_epochs(self) -> bool:
        """Whether they are short and of equal batches, with nothing to do between them."""
        if type(self.data) is not ArrayFeed or self._device != "cpu":
            return False
        batches, rest = divmod(len(self.data.samples), self.batch_size)
        return (
            batches < _STEPS_BETWEEN_SNAPSHOTS
            and not (batches and rest)
            and not (self.callbacks or self.metrics or self.validation)
            and not is_users_schedule(self._state.optimizer.lr)
            and not self._runner.model.calls_python
        )

    def _train_joined(self, most: int, progress: Progress) -> list[float]:
        assert isinstance(self.data, ArrayFeed)
        samples, clock = self.data.samples, self._state.clock
        if clock.batches:  # an epoch that was cut short
            return []
        numbers, size = range(clock.epochs, clock.epochs + most), min(self.batch_size, len(samples))
        orders = (samples.order(self._shuffler(number)) for number in numbers)
        losses = self._runner.train_epochs(samples, orders, size)
        progress.on_steps(clock.batches)
        clock.batching, self._may_join = self._batching, bool(losses)
        return losses

    def _shuffler(self, epoch: int) -> "np.random.Generator | None":
        order_matters = self._batching[0] != 1 or self._runner.model.calls_python
        return self._state.random(Stream.SHUFFLE, epoch) if self.shuffle and order_matters else None

    def _pause(self) -> int:
        """Called before each run of steps. Returns how many it may have."""
        self._rollback.between_steps()
        most = sys.maxsize
        for saver in self._savers:
            if saver._is_due_now(self.net):
                if not self._rollback.is_finite():
                    raise self._divergence()
                self._is_in_step, self._is_saving = False, True
                saver._save_now(self.net)
                self._is_in_step, self._is_saving = True, False
            most = min(most, saver.steps_until_due(self._state.clock.steps))
        return most

    def _scores(self) -> dict[str, float]:
        runner, metrics = self._runner, self.metrics
        scores = score(runner, self.data, metrics, with_loss=False) if metrics else {}
        if self.validation is not None:
            held_out = score(runner, self.validation, metrics, with_loss=True)
            scores |= {f"val_{name}": value for name, value in held_out.items()}
        return scores

    def _divergence(self) -> Exception:
        epoch = self._epochs_done + 1
        self._rollback.undo()
        if not is_finite([parameter.value for parameter in self._runner.model.parameters]):
            return ValueError("the weights held NaN or infinity before this training began")
        return DivergenceError(
            f"training diverged in epoch {epoch}: the loss or the weights became NaN or infinite. "
            "Lower the learning rate, scale x and y to about unit size, or set clip_norm. The "
            f"weights are back as they were before epoch {self._epochs_done + 1}."
        )

    def _task(self) -> list[Any]:
        """If any of this differs, an earlier call's losses say nothing about this one's."""
        model = self._runner.model
        return [
            self._batching,
            self.validation and self.validation.batches(1),
            getattr(model.loss, "name", None),
            list(self._history.curves),
            [parameter.shape for parameter in model.parameters],
        ]

    def record(self) -> Run:
        """What a later call needs to go on from here."""
        states = [(type(callback).__name__, callback.get_state()) for callback in self.callbacks]
        return Run(
            task=self._task(),
            curves={name: np.array(curve, float) for name, curve in self._history.curves.items()},
            callbacks=[(name, state) for name, state in states if state is not None],
            stopped_short_of=self.until_epoch if self._is_stopped else None,
            has_ended=self._has_ended,
        )

    def _begin(self, run: Run | None) -> None:
        """Take up the earlier call where it stopped, if this one goes on with it."""
        if run and (run.task != self._task() or (run.has_ended and self.until_epoch is None)):
            run = None
        self._starts_afresh = run is None or run.has_ended
        if run is not None and self.until_epoch is not None:
            for name, curve in self._history.curves.items():
                curve += run.curves[name].tolist()
            self._epochs_before_history -= len(self._history.loss)
            self._is_stopped = run.stopped_short_of == self.until_epoch
        for callback in self.callbacks:
            callback.on_train_begin(self.net, self._history)
        is_done = self._is_stopped or self._epochs_done >= (self.until_epoch or math.inf)
        states = list(run.callbacks) if run and (is_done or not run.has_ended) else []
        for callback in self.callbacks:
            names = [name for name, _ in states]
            if (name := type(callback).__name__) in names:
                callback.set_state(self.net, states.pop(names.index(name))[1])
