"""Fixed layers that scale a network's raw input, and keep a far value from a wild answer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, is_sparse, to_host
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value, as_matrix
from xpnn.caller import warn
from xpnn.checks import whole_number
from xpnn.data.ends import column_ends
from xpnn.layers.base import Backward, FusedLayer
from xpnn.tracing.tape import current
from xpnn_kernels.formulas import estimators as formulas

_MOST_NAMED = 20


def _endless(size: int) -> np.ndarray:
    return np.outer([-1, 1], np.full(size, float(np.finfo(np.float32).max)))


class _Fixed(FusedLayer):
    def _add_untrained(self, **arrays: np.ndarray) -> None:
        for name, start in arrays.items():
            self.add_parameter(name, start)
            self._parameters[name].trainable = False

    def _rows(self, ops: Ops, name: str) -> list[Value]:
        matrix = as_matrix(ops.read(self._parameters[name]))
        return [matrix[row : row + 1] for row in range(matrix.shape[0])]


class Rescale(_Fixed):
    """Each column goes through its own line of straight pieces, which is zero at its `centre`.

    The line has `slopes[k]` between `knots[k]` and `knots[k + 1]`, and is level outside them all.
    As a network's first layer, it warns of a value that is in none of the `spans`, each a pair of
    rows of `limits`, and calls the columns by any `names`. Nothing in it is trained, and it starts
    as the identity.
    """

    checks_input = True

    def __init__(
        self, size: int, pieces: int = 1, spans: int = 1, names: Sequence[str] | None = None
    ) -> None:
        self.size, self.pieces = whole_number("size", size), whole_number("pieces", pieces)
        self.spans = whole_number("spans", spans)
        self.names = None if names is None else tuple(map(str, names))
        if self.names is not None and len(self.names) != self.size:
            raise ValueError(f"names must name {self.size} columns, not {len(self.names)}")
        self._add_untrained(
            centre=np.zeros(self.size),
            knots=np.repeat(_endless(self.size), [1, self.pieces], axis=0),
            slopes=np.ones((self.pieces, self.size)),
            limits=np.tile(_endless(self.size), (self.spans, 1)),
        )

    def fixed_settings(self) -> tuple[object, ...]:
        return self.size, self.pieces, self.spans, self.names

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        if x.shape[-1] != len(self.centre):
            raise ValueError(f"expected {len(self.centre)} inputs a sample, but got {x.shape[-1]}")
        (centre,), knots = self._rows(ops, "centre"), self._rows(ops, "knots")
        pieces = list(zip(knots, knots[1:], self._rows(ops, "slopes"), strict=False))
        y = self._first_ramp(ops, x, centre, *pieces[0])
        for piece in pieces[1:]:
            y = ops.map(formulas.add_ramp, y, x, centre, *piece)

        def backward(error: Value) -> Value:
            total = ops.zeros(x.shape)
            for piece in pieces:
                total = ops.map(formulas.add_ramp_backward, total, error, x, *piece)
            return total

        return y, backward

    def _first_ramp(self, ops: Ops, *arguments: Value) -> Value:
        return ops.map(formulas.ramp, *arguments)

    def check_input(self, samples: Array) -> None:
        if samples.shape[1] == self.size:
            warn_of_far_values(
                samples, to_host(self.limits), (self.names or range(self.size)).__getitem__
            )


class HoldOutputs(_Fixed):
    """Clips to the two rows of `bounds`, for each sample that came into the network far.

    A far sample has a value outside the two rows of `limits`. Outside a network there is no such
    input, and the layer changes nothing.
    """

    def __init__(self, network_inputs: int, size: int) -> None:
        self.network_inputs = whole_number("network_inputs", network_inputs)
        self.size = whole_number("size", size)
        self._add_untrained(limits=_endless(self.network_inputs), bounds=_endless(self.size))

    def fixed_settings(self) -> tuple[object, ...]:
        return self.network_inputs, self.size

    def trace(self, x: Value) -> Value:
        from xpnn.tracing.array import Traced

        if (node := current().network_input) is None:
            return x.copy()
        (low, high), given = self.limits, Traced(node)
        is_far = ((given < low) | (given > high)).any(axis=-1, keepdims=True)
        return np.where(is_far, np.clip(x, *self.bounds), x)

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        if (given := ops.checked_input) is None:
            return x, lambda error: error
        widths = self.limits.shape[1], self.bounds.shape[1]
        if (given.shape[1:], x.shape[1:]) != (widths[:1], widths[1:]):
            raise ValueError("it needs a network from {} inputs to {} outputs".format(*widths))
        far = ops.map(formulas.excess, given, *self._rows(ops, "limits"))
        y = ops.map(formulas.hold, x, *self._rows(ops, "bounds"), per_row=[far])
        return y, lambda error: ops.map(formulas.hold_backward, error, x, y)


def outside_spans(values: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """For each value of a matrix, whether it is inside no pair of rows of `limits`."""
    return np.asarray(((values < limits[::2, None]) | (values > limits[1::2, None])).all(axis=0))


def _far_values(x: Any, limits: np.ndarray) -> Iterator[tuple[int, float]]:
    """Each column that has a value in none of its spans, and such a value."""
    ends = column_ends(x)
    is_end_far = outside_spans(ends, limits)
    is_in_one = ((limits[::2] <= ends[0]) & (ends[1] <= limits[1::2])).any(axis=0)
    for column in np.flatnonzero(~is_in_one).tolist():
        if is_end_far[:, column].any():
            yield column, ends[is_end_far[:, column].argmax(), column]
            continue
        values = to_host(x[:, [column]])
        is_far = outside_spans(values, limits[:, [column]])
        if is_far.any():
            yield column, values[is_far.argmax(), 0]


def canonical(x: Any) -> Any:
    """Sparse rows, with the entries for one place added up."""
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    return x


def far_zeros(limits: np.ndarray) -> np.ndarray:
    """The columns in which zero is inside no span."""
    return np.flatnonzero(outside_spans(np.zeros((1, 1)), limits))


def _far_sparse_values(x: Any, limits: np.ndarray, zeros: np.ndarray) -> list[tuple[int, float]]:
    """At a cost set by the stored values, not by the width."""
    x = canonical(x.tocsr())
    columns, values = x.indices.astype(np.intp), x.data
    counts = np.bincount(columns, minlength=x.shape[1])[zeros] if len(zeros) else zeros
    for low, high in zip(limits[::2], limits[1::2], strict=True):
        is_outside = (values < low[columns]) | (values > high[columns])
        columns, values = columns[is_outside], values[is_outside]
        if not len(columns):
            break
    found = dict.fromkeys(zeros[counts < x.shape[0]].tolist(), 0.0)
    return sorted((found | dict(zip(columns.tolist(), values.tolist(), strict=True))).items())


def warn_of_far_values(
    x: Any,
    limits: np.ndarray,
    names: Callable[[int], object],
    zeros: np.ndarray | None = None,
) -> None:
    """Once, if this matrix, dense or sparse, has a value inside no pair of rows of `limits`.

    `zeros` is `far_zeros(limits)`, if the caller has kept it.
    """
    if is_sparse(x):
        far = _far_sparse_values(x, limits, far_zeros(limits) if zeros is None else zeros)
    else:
        far = list(_far_values(x, limits))
    if far:
        found = [f"column {names(c)!r} holds {value:.6g}" for c, value in far[:_MOST_NAMED]]
        if len(far) > _MOST_NAMED:
            found.append(f"and {len(far) - _MOST_NAMED} more columns")
        warn(
            f"Values far outside the training range are held at a bound: {'; '.join(found)}. "
            "Look for a wrong unit, a typo, or a code for a missing value."
        )
