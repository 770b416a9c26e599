"""A data set in memory."""

from __future__ import annotations  # or they would import numpy.random

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from xpnn.backend.arrays import Array, Shape, as_real_array, is_sparse, lies_on_gpu, to_host
from xpnn.backend.sparse import is_mostly_zeros, is_sparse_enough
from xpnn.data.fields import shape_of
from xpnn.data.validation import require_between, require_finite
from xpnn_kernels.waiting import interruptibly

_QUICK_SHUFFLE_ROWS = 2_000_000
_ALL_ZERO = "sample_weight is zero for every row"


class Portion(Protocol):
    """Where ranks train together, this one's part of a batch."""

    @property
    def rows(self) -> slice: ...

    def recorder(self, xp: Any, dtype: np.dtype, steps: int) -> Any:
        """One that can also add up the gradients of all the ranks."""


class Form(NamedTuple):
    """All that a recording depends on, of the data."""

    x_shape: Shape
    matrices: tuple[tuple[np.dtype, int, bool, bool], ...]
    """The fields of a `Source` for x, then for y and the weights where there are any."""
    y: tuple[Shape, str] | None
    """One sample's shape, and the kind of dtype that it was given in."""
    is_unchecked: bool
    leaves_out: bool
    was_sparse: bool


@dataclass(frozen=True)
class Samples:
    """x, y and weights as matrices with a row a sample. x and y are views of the user's arrays."""

    x: Array
    x_shape: Shape
    """Of one sample, as it was given."""
    y: Array | None = None
    y_shape: Shape = ()
    weights: Array | None = None
    """Their mean over `rows` is one."""
    rows: np.ndarray | None = None
    """The rows that belong to the set; None for all."""
    portion_of: Callable[[int], Portion] | None = None
    """Where ranks train together: which rows of a batch of that size are this one's."""
    is_unchecked: bool = False
    """Whether it is left to the step to see that x is finite, while each batch is in cache."""
    was_sparse: bool = False
    """Whether x was given as a sparse matrix. A GPU has its rows as dense ones."""
    y_kind: str = "f"
    """Of the dtype that y was given in: "f", "i" or "b"."""
    leaves_out: bool = False
    """Whether some targets do not count. Only then does a step look for them."""

    def __len__(self) -> int:
        return self.x.shape[0] if self.rows is None else len(self.rows)

    @property
    def matrices(self) -> list[Array]:
        return [matrix for matrix in (self.x, self.y, self.weights) if matrix is not None]

    @cached_property
    def form(self) -> Form:
        x, *others = self.matrices
        y = None if self.y is None else (self.y_shape, self.y_kind)
        first = x.dtype, x.shape[1], is_sparse(x), is_mostly_zeros(x, y is not None)
        matrices = first, *[(m.dtype, m.shape[1], False, False) for m in others]
        return Form(self.x_shape, matrices, y, self.is_unchecked, self.leaves_out, self.was_sparse)

    @property
    def touches_gpu(self) -> bool:
        return lies_on_gpu(self.x) or lies_on_gpu(self.y)

    def with_matrices(self, change: Callable[[Array], Array]) -> Samples:
        x, y, weights = (m if m is None else change(m) for m in (self.x, self.y, self.weights))
        return replace(self, x=x, y=y, weights=weights)

    def order(self, random: np.random.Generator | None = None) -> np.ndarray:
        if random is not None:
            shuffle = partial(random.permutation, len(self) if self.rows is None else self.rows)
            return interruptibly(shuffle) if len(self) > _QUICK_SHUFFLE_ROWS else shuffle()
        return np.arange(len(self)) if self.rows is None else self.rows

    def without_targets(self) -> Samples:
        return Samples(self.x, self.x_shape, rows=self.rows, was_sparse=self.was_sparse)

    def subset(self, rows: np.ndarray) -> Samples:
        weights = None if self.weights is None else with_mean_one(self.weights, rows)
        return replace(self, rows=rows, weights=weights)


def with_mean_one(weights: Array, rows: np.ndarray | slice) -> Array:
    largest = weights[rows].max()
    if largest == 0:
        raise ValueError(_ALL_ZERO)
    scaled = weights / largest  # so that their sum cannot overflow
    return scaled / scaled[rows].mean()


def require_rows(array: Array, name: str, count: int | None = None) -> None:
    if array.ndim == 0:
        raise ValueError(
            f"{name} must have a row for each sample, but it is the one number {array}"
        )
    if count is not None and len(array) != count:
        raise ValueError(f"x has {count} rows, but {name} has {len(array)}")
    if array.size == 0:
        lack = "columns" if len(array) else "rows"
        raise ValueError(f"{name} has no {lack}: its shape is {array.shape}")


def _matrix(
    value: Any, name: str, dtype: np.dtype, count: int | None = None, checks: bool = True
) -> tuple[Array, Shape]:
    if isinstance(value, Mapping):
        return _packed(value, name, dtype, count)
    array = as_real_array(value, name)
    require_rows(array, name, count)
    matrix = array.reshape(len(array), -1)
    if checks:
        require_finite(matrix, name, dtype)
    return matrix, array.shape[1:]


def _packed(
    given: Mapping[Any, Any], name: str, dtype: np.dtype, count: int | None
) -> tuple[Array, Shape]:
    """A copy of a dict's arrays, side by side."""
    arrays = {}
    for key in sorted(given, key=str):
        label = f"{name}[{key!r}]"
        if len(getattr(given[key], "columns", ())) > 1:
            raise TypeError(
                f"{label} is a frame, whose columns would be taken by position; pass "
                "frame[columns].to_numpy(), or a key for each column"
            )
        matrix, shape = _matrix(given[key], label, dtype, count)
        if matrix.dtype.kind in "iu":
            most = 2 << np.finfo(dtype).nmant
            demand = f"{label} must be within ±{most:,}, as far as {dtype} counts exactly"
            require_between(matrix, -most, most, demand)
        count, arrays[key] = len(matrix), to_host(matrix).reshape(len(matrix), *shape)
    if count is None:
        raise ValueError(f"{name} is an empty dict")
    packed = shape_of(arrays)
    matrix = np.zeros((count, *packed), dtype)
    for view, array in zip(packed.views(matrix), arrays.values(), strict=True):
        view[...] = array
    return matrix, packed


def _compressed_rows(x: Any, dtype: np.dtype, needs_gradient: bool) -> Any:
    """A sparse matrix as the kernels read it. They trust its indices, so those are checked."""
    from scipy.sparse import csr_array

    if x.ndim != 2 or 0 in x.shape:
        raise ValueError(f"a sparse x must have rows and columns, but its shape is {x.shape}")
    x = x.tocsr()
    index = np.promote_types(x.indices.dtype, x.indptr.dtype)
    parts = (
        as_real_array(x.data, "x"),
        x.indices.astype(index, copy=False),
        x.indptr.astype(index, copy=False),
    )
    x = csr_array(tuple(map(np.ascontiguousarray, parts)), shape=x.shape)
    x.check_format(full_check=True)
    try:
        require_finite(x.data[:, None], "x", dtype)
    except ValueError:
        entry = np.argmin(np.abs(x.data) <= np.finfo(dtype).max)
        row = np.searchsorted(x.indptr, entry, side="right") - 1
        raise ValueError(
            f"x must be finite in {dtype}, but row {row} holds NaN or infinity"
        ) from None
    if is_sparse_enough(x):  # these arrays may be the user's, so they are replaced and not edited
        x.data = x.data.astype(dtype, copy=False)
        x.indices, x.indptr = (one.astype(np.int32, copy=False) for one in (x.indices, x.indptr))
        if needs_gradient and not x.has_sorted_indices:
            x = x.sorted_indices()
    return x


def checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    """As a column of float64, on the host."""
    weights, shape = _matrix(sample_weight, "sample_weight", np.dtype(np.float64), count)
    if weights.shape[1] != 1:
        raise ValueError(f"sample_weight must be one number a row, not of shape {(count, *shape)}")
    require_between(weights, 0, np.inf, "sample_weight must not be negative")
    if not weights.any():
        raise ValueError(_ALL_ZERO)
    return to_host(weights).astype(np.float64, copy=False)


def relative_weights(sample_weight: Any, count: int) -> np.ndarray | None:
    """Checked, and with a mean of one."""
    if sample_weight is None:
        return None
    return with_mean_one(checked_weights(sample_weight, count), slice(None))


def checked_samples(
    x: Any, y: Any, sample_weight: Any, dtype: np.dtype, defers_x: bool = False
) -> Samples:
    is_unchecked = defers_x and type(x) is np.ndarray and x.dtype.kind == "f"
    if is_sparse(x):
        x, x_shape = _compressed_rows(x, dtype, y is not None), x.shape[1:]
    else:
        x, x_shape = _matrix(x, "x", dtype, checks=not is_unchecked)
    y, y_shape = (None, ()) if y is None else _matrix(y, "y", dtype, x.shape[0])
    weights = relative_weights(sample_weight, x.shape[0])
    y_kind = "f" if y is None else y.dtype.kind.replace("u", "i")
    return Samples(
        x,
        x_shape,
        y,
        y_shape,
        weights,
        is_unchecked=is_unchecked,
        was_sparse=is_sparse(x),
        y_kind=y_kind,
    )
