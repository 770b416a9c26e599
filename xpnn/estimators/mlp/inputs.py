"""From X to the matrix that the network takes, with no copy where it is one already."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import validate_data

from xpnn.backend.dataframes import column_names, is_frame
from xpnn.estimators.classical.columns import note_columns, require_columns
from xpnn.estimators.classical.common import FLOATS, on_host
from xpnn.tables.encoder import TableEncoder
from xpnn.tables.records import as_records
from xpnn.tables.schema import is_finite

_FLOATS = frozenset(map(np.dtype, FLOATS))
_PLAIN_TYPES = np.ndarray, sparse.csr_array, sparse.csr_matrix


def _is_table(x: Any) -> bool:
    """A frame, unless it is only a sparse matrix with names."""
    return is_frame(x) and not hasattr(x, "sparse")


def _array(estimator: Any, x: Any, reset: bool, has_encoder: bool = True) -> Any:
    """Checked by scikit-learn. Gaps, infinity and text are left to the encoder."""
    x = x if is_frame(x) else on_host(x)
    if isinstance(x, list | tuple):
        array = np.asarray(x)
        x = array.astype(float) if array.dtype.kind in "biuf" else np.array(x, object)
    # The engine converts integers a batch at a time, so they need no copy.
    kept = "biuOUT" if has_encoder else "biu"
    dtype = None if type(x) is np.ndarray and x.dtype.kind in kept else FLOATS
    options = {"accept_sparse": "csr", "dtype": dtype, "ensure_all_finite": not has_encoder}
    x = validate_data(estimator, x, reset=reset, **options)
    return sparse.csr_array(x) if sparse.issparse(x) else x


def _in_rows(x: Any) -> Any:
    """Training picks rows at random, which is slow where they lie across memory."""
    return x if sparse.issparse(x) else np.ascontiguousarray(x)


def _is_plain(estimator: Any, x: Any) -> bool:
    return (
        type(x) in _PLAIN_TYPES
        and x.dtype in _FLOATS
        and x.shape[1:] == (estimator.n_features_in_,)
        and x.shape[0] > 0
        and not hasattr(estimator, "feature_names_in_")
    )


def _like_the_first(estimator: Any, x: Any, encoder: TableEncoder) -> Any:
    """X, which scikit-learn's rules oblige to have the same columns in the same order.

    Dicts have no order, and go by name.
    """
    if _is_plain(estimator, x) or (encoder.schema.names and as_records(x) is not None):
        return x
    if not _is_table(x):
        return _array(estimator, x, reset=False)
    require_columns(estimator, x, encoder.schema.names)
    return x


def first_features(estimator: Any, x: Any, is_stream: bool = False) -> tuple[Any, TableEncoder]:
    """X as a matrix, and what encodes later ones. Notes the columns on the estimator."""
    names = column_names(x) if is_frame(x) else None
    if _is_table(x):
        note_columns(estimator, x)
    else:
        x = _array(estimator, x, reset=True)
    matrix, encoder = TableEncoder.fit(x, is_stream, names)
    return _in_rows(matrix), encoder


def is_as_encoded(estimator: Any, x: Any, encoder: TableEncoder | None) -> bool:
    """Whether it is the matrix already, unless it has gaps."""
    is_as_given = encoder is None or not encoder.indicators
    return is_as_given and type(x) is np.ndarray and _is_plain(estimator, x)


def later_features(estimator: Any, x: Any, encoder: TableEncoder | None) -> Any:
    """X as a matrix with the columns of training. With no encoder, it must hold only numbers."""
    if is_as_encoded(estimator, x, encoder) and is_finite(x):
        return x
    if encoder is None:
        return _array(estimator, x, reset=False, has_encoder=False)
    return encoder.transform(_like_the_first(estimator, x, encoder))


def more_features(
    estimator: Any, x: Any, encoder: TableEncoder | None
) -> tuple[Any, TableEncoder | None]:
    """More rows to train on. Their new categories and gap flags are the matrix's last columns."""
    if encoder is None:
        return later_features(estimator, x, None), None
    return encoder.grow(_like_the_first(estimator, x, encoder))
