"""The loss as scikit-learn defines it: summed over a row's outputs, and averaged over rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import xlogy

from xpnn.backend.arrays import Array, Shape
from xpnn.backend.operations import Value
from xpnn.backend.ops import Immediate, Ops
from xpnn.losses import Loss
from xpnn_kernels.formulas import losses as formulas
from xpnn_kernels.formulas.estimators import half_squared_error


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
        last = y.shape[1] - 1
        return super().apply(ops, output, y[:, :last], y[:, last : last + 1], losses)

    def terms_in_mean(self, batch_shape: Shape) -> int:
        return batch_shape[0]

    @np.errstate(all="ignore")
    def of_outputs(self, output: np.ndarray, y: np.ndarray) -> float:
        """The loss, where the outputs are known already."""
        losses = np.empty((len(y), 1), output.dtype)
        ops = Immediate(np, output.dtype, False, np.random.default_rng)
        self.apply(ops, output, y, None, losses)
        return float(losses.sum(dtype=np.float64))

    def offset(self, y: np.ndarray) -> float:
        """The constant that makes a perfect fit's loss zero."""
        if self.name != "poisson":
            return 0.0
        counts = y[:, :-1].astype(np.float64)
        return float(np.mean((xlogy(counts, counts) - counts).sum(axis=1) * y[:, -1]))

    def reported_factor(self, outputs: int) -> float:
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
