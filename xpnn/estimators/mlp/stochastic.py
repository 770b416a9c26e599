"""SGD and Adam with scikit-learn's formulas, its record of each epoch, and its rules to stop."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from xpnn.caller import warn
from xpnn.errors import DivergenceError
from xpnn.estimators.mlp.model import ScaledModel
from xpnn.estimators.mlp.objective import Rows
from xpnn.network import Network
from xpnn.optimizers import Adam, Optimizer, Rule
from xpnn.training.history import History
from xpnn.training.stopping import EarlyStopper
from xpnn_kernels.formulas.estimators import velocity_step

_SMALLEST_ADAPTIVE_RATE = 1e-6

# Near a loss of zero, Adam throws the weights off now and then, and that lack of progress is just
# what ends a fit. A last epoch that is this many times worse than the best is not kept.
_SPIKE = 1.25
_BLOW_UP = 100  # a loss this many times the first, and above this, has diverged though it is finite


class _PenaltyOverRows(Optimizer):
    def penalty(self, rows: int) -> float:
        return self.l2 / rows


@dataclass
class _Momentum(_PenaltyOverRows):
    momentum: float
    nesterov: bool

    @property
    def rule(self) -> Rule:
        return Rule(velocity_step, ("velocity",), 3)

    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        return lr, self.momentum, self.nesterov


class _Adam(_PenaltyOverRows, Adam):
    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        """Epsilon is added before the bias correction, not after it."""
        rate, first, second, _, shrink = super().coefficients(lr, t)
        return rate, first, second, self.eps, shrink


@dataclass
class Pace:
    """What the rules for slowing and stopping carry from one `partial_fit` to the next."""

    stalled_epochs: int = 0
    slowdowns: int = 0


class StochasticRun:
    """One call of `fit` or `partial_fit`. It keeps the estimator's curves up to date."""

    def __init__(
        self, mlp: Any, model: ScaledModel, pace: Pace, rows: Rows, held_out: Rows | None
    ) -> None:
        self._mlp, self._model, self._pace = mlp, model, pace
        self._rows, self._held_out = rows, held_out
        self._batch_size = _batch_size(mlp.batch_size, len(rows.y))
        self._batches = math.ceil(len(rows.y) / self._batch_size)
        self._offset = model.objective.offset(rows.y)
        self._factor = model.objective.reported_factor(model.sizes[-1])
        self._norm = model.squared_norm()
        best = mlp.best_validation_loss_ if mlp.early_stopping else mlp.best_loss_
        self._stopper = EarlyStopper(
            mlp.tol, gains_add_up=False, stalled_epochs=pace.stalled_epochs
        )
        self._stopper.best = math.inf if best is None else best
        self._has_converged = False
        rate, l2 = self._rate(), mlp.alpha / rows.weight_unit
        self._optimizer = (
            _Momentum(rate, mlp.momentum, mlp.nesterovs_momentum, l2=l2)
            if mlp.solver == "sgd"
            else _Adam(rate, betas=(mlp.beta_1, mlp.beta_2), eps=mlp.epsilon, l2=l2)
        )

    def run(self, epochs: int) -> bool:
        """Says whether it stopped for lack of progress."""
        mlp, (x, y, _), stopper = self._mlp, self._rows, self._stopper
        mlp.n_iter_, can_go_back = 0, epochs > 1 or mlp.early_stopping
        self._copy_weights = self._model.net._copy_weights if can_go_back else None
        options: dict[str, Any] = {
            "optimizer": self._optimizer,
            "shuffle": mlp.shuffle,
            "verbose": False,
        }
        x = self._model.for_training(x)
        try:
            self._model.net.fit(x, y, epochs, self._batch_size, callbacks=[self._epoch], **options)
        except DivergenceError:
            if not (mlp.early_stopping and stopper.weights):
                raise
            mlp.n_iter_ += 1
            for curve in (mlp.loss_curve_, mlp.validation_loss_curve_, mlp.validation_scores_):
                curve.append(math.nan)
            message = "Training diverged, so the best weights so far are kept. Lower the rate."
            warn(message, ConvergenceWarning)
            return True
        finally:
            self._pace.stalled_epochs = stopper.stalled_epochs
            if stopper.weights and (mlp.early_stopping or mlp.loss_ > _SPIKE * mlp.best_loss_):
                with self._model.changing_weights():
                    stopper.restore()
        if mlp.loss_ > _BLOW_UP * max(1, mlp.loss_curve_[-mlp.n_iter_]):
            warn(
                f"Training diverged: the loss rose to {mlp.loss_:.3g} by epoch {mlp.n_iter_}, so "
                "the best weights so far are kept. Lower learning_rate_init.",
                ConvergenceWarning,
            )
            return True
        return self._has_converged

    def _rate(self) -> float:
        mlp = self._mlp
        if mlp.solver == "sgd" and mlp.learning_rate == "invscaling":
            return mlp.learning_rate_init / (mlp.t_ + 1) ** mlp.power_t
        return mlp.learning_rate_init / (5**self._pace.slowdowns if self._adapts else 1)

    @property
    def _adapts(self) -> bool:
        return self._mlp.solver == "sgd" and self._mlp.learning_rate == "adaptive"

    def _penalty(self) -> float:
        """Its mean over the epoch's steps, taking the weights' norm to have moved evenly."""
        before, self._norm = self._norm, self._model.squared_norm()
        norm = before + (self._norm - before) * (self._batches - 1) / (2 * self._batches)
        return 0.5 * self._optimizer.l2 * norm * self._batches / len(self._rows.y)

    def _epoch(self, net: Network, history: History) -> bool:
        mlp, stopper = self._mlp, self._stopper
        mlp.n_iter_ += 1
        mlp.t_ += len(self._rows.y)
        mlp.loss_ = (history.loss[-1] + self._offset) * self._factor + self._penalty()
        mlp.loss_curve_.append(mlp.loss_)
        if mlp.verbose:
            print(f"Iteration {mlp.n_iter_}, loss = {mlp.loss_:.8f}")
        if self._held_out is not None:
            self._validate(self._held_out)
        if mlp.early_stopping:
            stopper.note(mlp.validation_loss_curve_[-1], self._copy_weights)
        else:
            stopper.note(mlp.loss_, self._copy_weights)
            mlp.best_loss_ = stopper.best
        if stopper.stalled_epochs > mlp.n_iter_no_change:
            self._slow_down_or_stop()
        if mlp.solver == "sgd":
            self._optimizer.lr = self._rate()
        return self._has_converged

    def _validate(self, rows: Rows) -> None:
        mlp, objective = self._mlp, self._model.objective
        output = self._model.outputs(rows.x)
        loss = (objective.of_outputs(output, rows.y) + objective.offset(rows.y)) * self._factor
        score = mlp._score_outputs(output, rows.y) if math.isfinite(loss) else math.nan
        mlp.validation_loss_curve_.append(loss)
        mlp.validation_scores_.append(score)
        mlp.best_validation_score_ = max(mlp.best_validation_score_, score)
        if mlp.verbose:
            print(f"Validation score: {score:f}, loss = {loss:.8f}")
        mlp.best_validation_loss_ = min(mlp.best_validation_loss_, loss)

    def _slow_down_or_stop(self) -> None:
        mlp = self._mlp
        self._has_converged = not self._adapts or self._rate() <= _SMALLEST_ADAPTIVE_RATE
        if not self._has_converged:
            self._pace.slowdowns += 1
            self._stopper.stalled_epochs = 0
        if mlp.verbose:
            print(
                f"{'Validation' if mlp.early_stopping else 'Training'} loss did not improve more "
                f"than tol={mlp.tol:f} for {mlp.n_iter_no_change} consecutive epochs.",
                "Stopping."
                if self._has_converged
                else f"Setting learning rate to {self._rate():f}",
            )


def _batch_size(asked: int | str, rows: int) -> int:
    if isinstance(asked, str):
        return min(200, rows)
    if asked > rows:
        warn(f"batch_size={asked} is clipped to the {rows} rows there are")
    return min(asked, rows)
