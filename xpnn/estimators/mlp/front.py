"""The scaling of a model's input, as a layer, and the search for far values."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.estimators.mlp.scaling import Scaling
from xpnn.layers.base import Backward
from xpnn.layers.rescale import Rescale, canonical, outside_spans
from xpnn_kernels.formulas.estimators import flagged_ramp, nan_outside

Layer = TypeVar("Layer", bound=Rescale)


class QuietRescale(Rescale):
    """Leaves the warning to the estimator."""

    checks_input = False


class FlaggingRescale(QuietRescale):
    """In prediction, a value outside `limits` makes its row NaN, which spares a pass over X.

    It hands on compressed sparse rows untouched, so those must have been scaled already.
    """

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        if ops.input_is_sparse:
            return x, lambda error: error
        y, backward = super().apply(ops, x)
        if not ops.training and self.pieces > 1:
            y = ops.map(nan_outside, y, x, *self._rows(ops, "limits"))
        return y, backward

    def _first_ramp(self, ops: Ops, *arguments: Value) -> Value:
        """A straight line is flagged in the same pass."""
        if ops.training or self.pieces > 1:
            return super()._first_ramp(ops, *arguments)
        return ops.map(flagged_ramp, *arguments, *self._rows(ops, "limits"))


def within_range(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    largest = np.finfo(dtype).max
    return np.clip(array, -largest, largest)


def _flagged_limits(scaling: Scaling) -> np.ndarray:
    """A flagged row is computed twice, so the columns with markers are left to the host."""
    limits = scaling.core.copy()
    limits[:, scaling.outlying] = [[-np.inf], [np.inf]]
    return limits


def layer_arrays(scaling: Scaling, dtype: np.dtype, warns: bool = False) -> dict[str, np.ndarray]:
    arrays = {"centre": scaling.median, "knots": scaling.knots, "slopes": scaling.slopes}
    arrays["limits"] = scaling.limits if warns else _flagged_limits(scaling)
    return {name: within_range(array, dtype) for name, array in arrays.items()}


def scaling_layer(
    kind: type[Layer], scaling: Scaling, dtype: np.dtype, names: Sequence[str] | None = None
) -> Layer:
    arrays = layer_arrays(scaling, dtype, kind.checks_input)
    layer = kind(len(scaling.median), len(scaling.slopes), len(arrays["limits"]) // 2, names)
    for name, array in arrays.items():
        setattr(layer, name, array)
    return layer


def far_rows(x: Any, limits: np.ndarray) -> np.ndarray:
    """Those that go outside the two rows of limits."""
    if isinstance(x, np.ndarray):
        return np.flatnonzero(((x < limits[0]) | (x > limits[1])).any(axis=1))
    x, is_zero_far = canonical(x), (limits[0] > 0) | (limits[1] < 0)
    low, high = limits[:, x.indices]
    is_outside = (x.data < low) | (x.data > high)
    # A stored value takes the place of a zero, which may have been far.
    changes = is_outside.astype(int) - is_zero_far[x.indices]
    counts = sparse.csr_array((changes, x.indices, x.indptr), x.shape).sum(axis=1)
    return np.flatnonzero(counts + is_zero_far.sum())


def is_within(x: Any, limits: np.ndarray) -> bool:
    """Whether each value of a few columns is inside some pair of rows of `limits`."""
    values = x if isinstance(x, np.ndarray) else x.toarray()
    return not outside_spans(values, limits).any()
