"""The range of each column of a matrix."""

from typing import Any

import numpy as np

from xpnn.backend.arrays import lies_on_gpu, to_host

_LONG_ROW, _CACHED_VALUES = 1024, 1 << 17


def column_ends(x: Any) -> np.ndarray:
    """Each column's least and greatest value, as two rows. `x` may be a SciPy sparse matrix."""
    if lies_on_gpu(x):
        return np.array([to_host(x.min(axis=0)), to_host(x.max(axis=0))], np.float64)
    if not isinstance(x, np.ndarray):
        x = x.tocsc()
        return np.array([x.min(axis=0).toarray().ravel(), x.max(axis=0).toarray().ravel()], float)
    if len(x) == 1:
        return x.repeat(2, axis=0).astype(np.float64, copy=False)
    # NumPy is slow over short rows, so several are taken as one; and both passes share the cache.
    joined = max(1, _LONG_ROW // x.shape[1])
    whole = len(x) - len(x) % joined
    if x.size > _CACHED_VALUES and joined < len(x) and x.flags.c_contiguous:
        rows = x[:whole].reshape(-1, joined * x.shape[1])
        pieces = np.array_split(rows, min(len(rows) // 8, rows.size // _CACHED_VALUES) + 1)
        ends = np.array([(piece.min(axis=0), piece.max(axis=0)) for piece in pieces])
        x = np.vstack([ends.reshape(-1, x.shape[1]), x[whole:]])
    return np.array([x.min(axis=0), x.max(axis=0)], np.float64)
