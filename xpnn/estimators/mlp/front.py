"""The scaling of a model's input, as a layer, and on sparse rows."""

from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.estimators.mlp.scaling import Scaling, subtract_sparse
from xpnn.layers.base import Backward
from xpnn.layers.rescale import Rescale
from xpnn_kernels.formulas.estimators import nan_outside

Layer = TypeVar("Layer", bound=Rescale)


class FlaggingRescale(Rescale):
    """In prediction, a value outside `limits` makes its row NaN, which spares a pass over X."""

    checks_input = False

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        y, backward = super().apply(ops, x)
        if not ops.training:
            y = ops.map(nan_outside, y, x, *self._rows(ops, "limits"))
        return y, backward


def layer_arrays(scaling: Scaling, dtype: np.dtype) -> dict[str, np.ndarray]:
    largest = np.finfo(dtype).max
    arrays = {"centre": scaling.median, "knots": scaling.knots, "slopes": scaling.slopes}
    arrays["limits"] = scaling.limits
    return {name: np.clip(array, -largest, largest) for name, array in arrays.items()}


def scaling_layer(kind: type[Layer], scaling: Scaling, dtype: np.dtype) -> Layer:
    layer = kind(len(scaling.median), len(scaling.slopes))
    for name, array in layer_arrays(scaling, dtype).items():
        setattr(layer, name, array)
    return layer


def _canonical(x: Any) -> Any:
    """Entries for one place are added up before any is clipped."""
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    return x


def clipped(x: Any, limits: np.ndarray) -> Any:
    """Dense or sparse, as x is."""
    if isinstance(x, np.ndarray):
        return np.clip(x, *limits)
    x, zeros = _canonical(x), np.clip(0, *limits)
    values = np.clip(x.data, *limits[:, x.indices])
    # Where a zero is far, each row gets its limit, and then a row with a value loses it exactly.
    parts = x.indices, x.indptr
    stored = sparse.csr_array((zeros[x.indices], *parts), x.shape)
    return subtract_sparse(-stored, -zeros) + sparse.csr_array((values, *parts), x.shape)


def far_rows(x: Any, limits: np.ndarray) -> np.ndarray:
    """Of a sparse matrix."""
    return np.unique((clipped(x, limits) != x).nonzero()[0])


@np.errstate(over="ignore")
def scaled_stored(x: Any, scaling: Scaling, dtype: np.dtype) -> tuple[Any, bool]:
    """The scaled rows, less a scaled row of zeros; and whether any value may be far."""
    x = _canonical(x)
    values, columns = x.data, x.indices.astype(np.intp, copy=False)
    low, high, slopes = scaling.through_zero
    scaled, may_be_far = values * slopes.take(columns), scaling.is_zero_far
    (others,) = ((values < low.take(columns)) | (values > high.take(columns))).nonzero()
    if len(others):
        values, columns = values[others], columns[others]
        scaled[others] = scaling.scaled(values, columns) - scaling.of_zero[columns]
        may_be_far |= not np.array_equal(np.clip(values, *scaling.limits[:, columns]), values)
    scaled = scaled.astype(dtype, copy=False)
    return sparse.csr_array((scaled, x.indices, x.indptr), x.shape), may_be_far
