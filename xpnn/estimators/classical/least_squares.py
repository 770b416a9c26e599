"""The exact least-squares solution, in array code."""

import numpy as np

from xpnn.backend.arrays import Array, get_array_module

# Down to this share of the largest eigenvalue, one refinement makes XᵀX as accurate as an SVD.
_WEAKEST_EIGENVALUE = 1e-8


def least_squares(x: Array, y: Array, noise: float) -> tuple[Array, int]:
    """The shortest w that minimises |x @ w - y|, and the rank of x.

    Columns that cancel to within `noise` of their own lengths count as dependent, so that the
    answer does not turn on their units.
    """
    xp = get_array_module(x)
    lengths = xp.sqrt(xp.einsum("ij,ij->j", x, x))
    if len(x) < x.shape[1] or not xp.isfinite(lengths).all():
        weights, _, rank, _ = xp.linalg.lstsq(x, y, rcond=max(x.shape) * np.finfo(float).eps)
        return weights, int(rank)
    if not (used := lengths > 0).all():
        weights, rank = xp.zeros((x.shape[1], y.shape[1])), 0
        if used.any():
            weights[used], rank = least_squares(x.compress(used, axis=1), y, noise)
        return weights, rank
    lengths = lengths[:, None]

    values, vectors = xp.linalg.eigh(x.T @ x / lengths / lengths.T)
    kept = values > _WEAKEST_EIGENVALUE * values[-1]
    if not kept.all() and xp.linalg.norm(x @ (vectors[:, ~kept] / lengths), axis=0).max() > noise:
        # Weak directions that are not empty: only x itself has the digits to resolve them.
        left, singular, right = xp.linalg.svd(x / lengths.T, full_matrices=False)
        vectors, kept = right.T, singular > noise
        weights = (vectors[:, kept] / singular[kept] / lengths) @ (left.T @ y)[kept]
    else:
        root = vectors[:, kept] / xp.sqrt(values[kept]) / lengths
        weights = root @ (root.T @ (x.T @ y))
        weights += root @ (root.T @ (x.T @ (y - x @ weights)))

    if not kept.all():
        # Rounding leaks into the other columns, and would be magnified where they are short.
        empty = xp.where(abs(vectors[:, ~kept]) > noise, vectors[:, ~kept], 0)
        empty = xp.linalg.qr(empty / lengths)[0]
        weights -= empty @ (empty.T @ weights)
    return weights, int(kept.sum())
