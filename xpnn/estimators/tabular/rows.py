"""The rows that a fit learns from."""

from typing import Any, NamedTuple

import numpy as np

from xpnn.estimators.classical.common import on_host
from xpnn.tables.reading import ArrayTable

_FEW_ROWS = 100


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Rows":
        groups = None if self.groups is None else np.unique_inverse(self.groups[rows])[1]
        return Rows(self.x[rows], self.y[rows], self.weights[rows], groups)

    def counted(self) -> "Rows":
        """Without the rows that weigh nothing.

        In a tiny table chance decides much, so there the order of the rows is made not to matter,
        and a whole weight is that many copies of its row, as scikit-learn defines it.
        """
        if not self.weights.any():
            raise ValueError("every row has a weight of zero")
        if self.weights.sum() <= _FEW_ROWS and not (self.weights % 1).any():
            order = np.lexsort((self.y, *self.x.T))
            copies = self.take(np.repeat(order, self.weights[order].astype(int)))
            return copies._replace(weights=np.ones(len(copies.y)))
        return self if self.weights.all() else self.take(np.flatnonzero(self.weights))


def group_numbers(groups: Any, is_kept: np.ndarray) -> np.ndarray | None:
    """For the rows that are kept."""
    if groups is None:
        return None
    labels, rows = np.asarray(on_host(groups)), len(is_kept)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"groups has shape {labels.shape}, but X has {rows} rows")
    column = ArrayTable(labels[is_kept].reshape(-1, 1)).column(0, "groups")
    if None in column.values:
        raise ValueError("groups has missing values; give each such row a group, or drop it")
    return column.indices
