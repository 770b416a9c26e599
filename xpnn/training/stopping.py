"""Early stopping: the best epoch so far, and how long it has been since one gained enough."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from xpnn.training.snapshots import Weights


@dataclass
class EarlyStopper:
    """Lower values are better."""

    least_gain: float
    gains_add_up: bool
    """If so, a gain is measured from the last that counted, and must exceed `least_gain`. If not,
    it is measured from the best value, and must reach it, which is scikit-learn's rule."""
    best: float = math.inf
    last_counted: float = math.inf
    stalled_epochs: int = 0
    weights: Weights | None = None

    def note(self, value: float, copy_weights: Callable[[], Weights] | None) -> bool:
        """Take in an epoch's value. Returns whether it is the best so far."""
        if self.gains_add_up:
            counts = value < self.last_counted - self.least_gain
        else:
            counts = self.best - value >= self.least_gain
        self.last_counted = value if counts else self.last_counted
        self.stalled_epochs = 0 if counts else self.stalled_epochs + 1
        if is_best := value < self.best:
            self.best, self.weights = value, copy_weights and copy_weights()
        return is_best

    def restore(self) -> None:
        """Put back the best weights, if it has any."""
        if self.weights is not None:
            self.weights.restore()
        self.weights = None
