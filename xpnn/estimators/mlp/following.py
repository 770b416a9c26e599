"""Carrying a model's weights over to the scalings that later rows call for.

Weights can be adjusted so that no prediction changes. But a stream's first chunks may span a
sliver of the data, and slopes that were drawn or learnt there are wild over the rest of it. So a
model that is still finding its way keeps its weights in scaled units instead, as one behind a
running scaler would, and takes up half of each shift.
"""

from typing import Any

import numpy as np

from xpnn.estimators.mlp.model import ScaledModel, glorot_weights
from xpnn.estimators.mlp.scalers import Change
from xpnn.estimators.mlp.settings import Settings

_FEW_ROWS = 100
# A slower or an older model could not make up for a change in its predictions.
_BRISK_RATE, _MANY_STEPS = 1e-3, 10_000


def follow_rows(
    model: ScaledModel, settings: Settings, x: Any, y: np.ndarray, row_weights: np.ndarray | None
) -> None:
    inputs, targets = model.inputs, model.targets
    if inputs is None:
        return
    is_new = not model.is_settled and inputs.seen is not None and inputs.seen.rows < _FEW_ROWS
    of_inputs = inputs.follow(x, row_weights, model.dtype, model.bends)
    of_targets = None if targets is None else targets.follow(y, row_weights, model.objective.name)
    if of_inputs is None and of_targets is None:
        return
    pace, youth = (
        settings.learning_rate_init / _BRISK_RATE,
        _MANY_STEPS / (1 + model.net.steps_done),
    )
    freedom = 0 if model.is_settled else min(1, pace) * min(1, youth)
    kept = 1 - freedom, 1 - freedom * (1 if is_new else 0.5)
    with model.editing() as weights:
        if freedom and any(c is not None and c.has_woken.any() for c in (of_inputs, of_targets)):
            random = np.random.RandomState(model.seed)
            fresh = glorot_weights(model.sizes, settings.activation, random)
            _wake(weights[0][0], of_inputs, freedom * fresh[0][0])
            _wake(weights[-1][0].T, of_targets, freedom * fresh[-1][0].T)
        if of_inputs is not None:
            model.take_up_scaling()
            _adjust_first(*weights[0], of_inputs, *kept)
        if of_targets is not None and model.objective.out_activation == "exp":
            weights[-1][1][of_targets.columns] -= kept[1] * np.log(of_targets.growth)
        elif of_targets is not None:
            _adjust_last(*weights[-1], of_targets, *kept)


def _wake(matrix: np.ndarray, change: Change | None, fresh: np.ndarray) -> None:
    """A column that has been constant, with weights of zero, starts as the others did."""
    if change is not None:
        rows = change.columns[change.has_woken]
        matrix[rows] += fresh[rows]


def _adjust_first(
    matrix: np.ndarray, bias: np.ndarray, change: Change, of_growth: float, of_shift: float
) -> None:
    matrix[change.columns] *= change.growth[:, None] ** of_growth
    bias += np.einsum("i,ij", of_shift * change.shift, matrix[change.columns])


def _adjust_last(
    matrix: np.ndarray, bias: np.ndarray, change: Change, of_growth: float, of_shift: float
) -> None:
    growth = change.growth**of_growth
    matrix[:, change.columns] /= growth
    bias[change.columns] = bias[change.columns] / growth - of_shift * change.shift
