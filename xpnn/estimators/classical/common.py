"""What the classical estimators share: input, devices, and the order in which samples come."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state, check_X_y
from sklearn.utils.validation import check_is_fitted, validate_data

from xpnn.backend.arrays import (
    Array,
    as_real_array,
    beside,
    get_array_module,
    is_torch_tensor,
    to_host,
)
from xpnn.backend.dataframes import column_names, is_frame, library_of, to_numpy
from xpnn.backend.devices import array_module, resolve_device, working_on
from xpnn.data.samples import checked_weights
from xpnn.errors import DivergenceError
from xpnn.estimators.classical.columns import has_text_labels, note_columns, require_columns

FLOATS = (np.float64, np.float32)

# A compiled call does about this many multiply-adds, some milliseconds' worth, so Ctrl-C is heard.
_WORK_PER_CALL = 1 << 25
_MOST_STEPS_PER_CALL = 1 << 15


@contextmanager
def arrays_on(device: str) -> Iterator[ModuleType]:
    """The device's array module. Overflow is silent here: `require_no_divergence` reports it."""
    device = resolve_device(device)
    with working_on(device), np.errstate(all="ignore"):
        yield array_module(device)


def on_host(value: Any) -> Any:
    """Turns what scikit-learn would refuse or misread into NumPy, and leaves the rest."""
    if is_torch_tensor(value) or isinstance(value, np.ma.MaskedArray):
        return to_host(as_real_array(value, "the data"))
    if library_of(value) in ("polars", "pyarrow"):
        return to_numpy(value)
    return to_host(value)


def like(result: np.ndarray, X: Any) -> Array:
    """CuPy in, CuPy out. Class names, which CuPy cannot hold, stay in NumPy."""
    return beside(result, X) if result.dtype.kind in "biuf" else result


def read_samples(estimator: BaseEstimator, X: Any, y: Any = "no_validation", **options: Any) -> Any:
    """X, or X and y, checked by scikit-learn. X is float32 or float64, in C order."""
    options = {"dtype": FLOATS, "order": "C", **options}
    reset = options.pop("reset", True)
    if reset:
        vars(estimator).pop("_labels", None)
        if is_frame(X) and not has_text_labels(X):  # scikit-learn would let these be reordered
            estimator._labels = column_names(X)
    if not is_frame(X):
        return validate_data(estimator, on_host(X), on_host(y), reset=reset, **options)
    if reset:
        note_columns(estimator, X, y)
    elif has_text_labels(X):
        names = getattr(estimator, "feature_names_in_", None)
        require_columns(estimator, X, None if names is None else tuple(names))
    else:
        require_columns(estimator, X, getattr(estimator, "_labels", None))
    if isinstance(y, str):
        return check_array(on_host(X), input_name="X", estimator=estimator, **options)
    return check_X_y(on_host(X), on_host(y), estimator=estimator, **options)


def read_new_samples(estimator: BaseEstimator, X: Any) -> np.ndarray:
    check_is_fitted(estimator)
    return read_samples(estimator, X, reset=False, order=None)


def read_weights(name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A copy of weights that the user may have set, in the shape that the kernels rely on."""
    value = on_host(value)
    if np.shape(value) != shape:
        raise ValueError(f"{name} must have shape {shape}, not {np.shape(value)}")
    return check_array(
        value, dtype=dtype, order="C", copy=True, ensure_2d=False, allow_nd=True, input_name=name
    )


def sample_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    """As scikit-learn takes them, which may be one number for all the rows."""
    if sample_weight is None:
        return None
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    return checked_weights(given, rows)[:, 0]


def require_no_times(y: Any) -> None:
    """As floats they would be in a unit that nobody chose, and a gap would be -9e18."""
    if np.asarray(y).dtype.kind in "mM" or getattr(getattr(y, "dtype", None), "kind", "") == "M":
        raise ValueError("y holds dates or durations; convert them to numbers, such as days")


def require_no_divergence(weights: Array, cause: str) -> None:
    if not get_array_module(weights).isfinite(weights).all():
        raise DivergenceError(f"the weights became NaN or infinite: {cause}")


def generator(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, Integral):  # seeding a RandomState takes as long as a small fit
        return np.random.default_rng(int(random_state))
    return np.random.default_rng(check_random_state(random_state).randint(2**31))


def steps_per_call(work_per_step: int) -> int:
    return min(max(_WORK_PER_CALL // work_per_step, 1), _MOST_STEPS_PER_CALL)


def epochs_for(steps: int, rows: int) -> int:
    return math.ceil(steps / rows)


def slices(total: int, length: int) -> Iterator[slice]:
    return (slice(start, start + length) for start in range(0, total, length))


def visits(
    rows: int, epochs: int, random: np.random.Generator | None, work_per_step: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each call of a rule, the rows to visit and the share of training done at each."""
    length = steps_per_call(work_per_step)
    together = max(length // rows, 1)
    for epoch in range(0, epochs, together):
        order = np.tile(np.arange(rows), (min(together, epochs - epoch), 1))
        if random is not None:
            random.permuted(order, axis=1, out=order)
        for part in slices(order.size, length):
            piece, first = order.reshape(-1)[part], epoch * rows + part.start
            yield piece, np.arange(first, first + len(piece), dtype=np.float64) / (epochs * rows)
