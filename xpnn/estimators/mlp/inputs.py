"""Checking X and sample weights, with no cost where they are already plain arrays."""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import validate_data

from xpnn.estimators.classical.common import on_host

if TYPE_CHECKING:
    from xpnn.estimators.mlp.frames import FrameEncoder


def _is_table(x: Any) -> bool:
    """A DataFrame, unless it is empty or only a sparse matrix with names."""
    pandas = sys.modules.get("pandas")
    return (
        pandas is not None
        and isinstance(x, pandas.DataFrame)
        and not x.empty
        and not hasattr(x, "sparse")
    )


def _matrix(estimator: Any, x: Any, reset: bool) -> Any:
    x = on_host(x)
    # The engine converts integers a batch at a time, so they need no copy.
    is_whole = type(x) is np.ndarray and x.dtype.kind in "biu"
    dtype = None if is_whole else (np.float64, np.float32)
    x = validate_data(estimator, x, reset=reset, accept_sparse="csr", dtype=dtype)
    return sparse.csr_array(x) if sparse.issparse(x) else x


def _in_rows(x: Any) -> Any:
    """Training picks rows at random, which is slow where they lie across memory."""
    return x if sparse.issparse(x) else np.ascontiguousarray(x)


def first_features(estimator: Any, x: Any) -> tuple[Any, "FrameEncoder | None"]:
    """X as a matrix, and what encodes later ones. Notes the columns on the estimator."""
    if not _is_table(x):
        return _in_rows(_matrix(estimator, x, reset=True)), None
    from xpnn.estimators.mlp.frames import FrameEncoder  # needs pandas, which is optional

    validate_data(estimator, x, reset=True, skip_check_array=True)
    encoder = FrameEncoder(x)
    return _in_rows(encoder.transform(x)), encoder


def _is_plain(estimator: Any, x: Any) -> bool:
    is_csr = type(x) in (sparse.csr_array, sparse.csr_matrix)
    return (
        (is_csr or type(x) is np.ndarray)
        and x.dtype in (np.float32, np.float64)
        and x.shape[1:] == (estimator.n_features_in_,)
        and x.shape[0] > 0
        and not hasattr(estimator, "feature_names_in_")
        and (not is_csr or bool(np.isfinite(x.data).all()))
    )


def later_features(estimator: Any, x: Any, encoder: "FrameEncoder | None") -> Any:
    """X as a matrix with the first one's columns. The engine refuses what is not finite."""
    if encoder is None:
        return x if _is_plain(estimator, x) else _matrix(estimator, x, reset=False)
    if _is_table(x):
        if x.columns.tolist() != encoder.labels:
            validate_data(estimator, x, reset=False, skip_check_array=True)
        return encoder.transform(x)
    dtype = object if encoder.has_categories else "numeric"
    options = {"dtype": dtype, "accept_sparse": "csr", "ensure_all_finite": False}
    return encoder.transform(validate_data(estimator, x, reset=False, **options))
