"""The loss as scikit-learn defines it: summed over a row's outputs, and averaged over rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.special import xlogy

from xpnn.backend.arrays import Array, Shape
from xpnn.backend.operations import Value
from xpnn.backend.ops import Ops
from xpnn.losses import Loss
from xpnn_kernels.formulas import arithmetic
from xpnn_kernels.formulas import losses as formulas
from xpnn_kernels.formulas.estimators import half_squared_error

Measure: TypeAlias = Callable[[np.ndarray], tuple[float, np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class Objective(Loss):
    """`name` is the nearest of the engine's losses. The last column of y is each row's weight.

    The engine would rescale `sample_weight` in each call, which would cancel class weights in a
    stream of small batches.
    """

    out_activation: str = "identity"

    def check_targets(self, y: Array, shape: Shape, output_shape: Shape) -> None:
        """The estimator has checked them, in its users' terms."""

    def apply(
        self, ops: Ops, output: Value, y: Value, weights: Value | None, losses: Value
    ) -> Value:
        rows, outputs = output.shape
        width = y.shape[1] - 1
        targets, weights = y[:, :width], y[:, width : width + 1]
        if width != outputs:
            targets = ops.map(formulas.one_hot, ops.constant(np.arange(outputs)), per_row=[targets])
        share = ops.map(arithmetic.multiply, weights, per_row=[ops.scalar(1 / rows)])
        return ops.map(self.formula, output, targets, per_row=[share], out=[losses])[1]

    def against(self, y: np.ndarray, outputs: int) -> Measure:
        """The loss and the gradient that `apply` gives, for outputs that are already known."""
        targets, share = y[:, :-1], y[:, -1:] / len(y)
        if targets.shape[1] != outputs:
            targets = formulas.one_hot(np.arange(outputs, dtype=y.dtype), targets)

        @np.errstate(all="ignore")
        def measure(output: np.ndarray) -> tuple[float, np.ndarray]:
            losses, gradient = self.formula(output, targets, share)
            return float(losses.sum(dtype=np.float64)), gradient

        return measure

    def offset(self, y: np.ndarray) -> float:
        """The constant that makes a perfect fit's loss zero."""
        if self.name != "poisson":
            return 0.0
        counts = y[:, :-1].astype(np.float64)
        return float(np.mean((xlogy(counts, counts) - counts).sum(axis=1) * y[:, -1]))

    def reported_share(self, outputs: int) -> float:
        """scikit-learn reports the mean of a regression's outputs, though it descends their sum."""
        return 1 / outputs if self.out_activation == "identity" else 1.0


SOFTMAX = Objective("cross_entropy", formulas.cross_entropy, out_activation="softmax")
LOGISTIC = Objective(
    "binary_cross_entropy", formulas.binary_cross_entropy, out_activation="logistic"
)
REGRESSION = {
    "squared_error": Objective("mse", half_squared_error),
    "absolute_error": Objective("mae", formulas.mae),
    "huber": Objective("huber", formulas.huber),
    "poisson": Objective("poisson", formulas.poisson, out_activation="exp"),
}


class Rows(NamedTuple):
    """Data that is ready for the network."""

    x: Any
    y: np.ndarray
    """Scaled targets or class numbers, then the weights."""
    weight_unit: float
    """What the weights were divided by. As in scikit-learn, it divides `alpha` too."""
