"""Thresholds on numbers, such as a legal limit. A network learns one slowly, and blurs it."""

from typing import NamedTuple

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from xpnn.estimators.tabular.features import Layout

_MOST_CUTS = 12
_MOST_ROWS, _MOST_CELLS, _FEWEST_ROWS = 12_000, 120_000, 1000


class Cuts(NamedTuple):
    columns: np.ndarray
    """Among the positions."""
    thresholds: np.ndarray


NO_CUTS = Cuts(np.zeros(0, np.int32), np.zeros(0, np.float32))


def find_cuts(
    features: np.ndarray, layout: Layout, signals: np.ndarray, weights: np.ndarray, rows: np.ndarray
) -> Cuts:
    """Where a small tree splits these rows, with a gain that chance does not explain."""
    if not layout.positions:
        return NO_CUTS
    count = min(len(rows), _MOST_ROWS, max(_MOST_CELLS // layout.positions, _FEWEST_ROWS))
    rows = rows[np.linspace(0, len(rows) - 1, count).astype(int)]
    grower = DecisionTreeRegressor(
        max_leaf_nodes=_MOST_CUTS + 1,
        min_samples_leaf=5,
        min_impurity_decrease=2 * np.log(count * layout.positions) / count,
        random_state=0,
    )
    positions = features[rows, layout.tokens : layout.tokens + layout.positions]
    tree = grower.fit(positions, signals[rows], weights[rows]).tree_
    is_split = tree.feature >= 0
    # Off the midpoint, where a new value may well lie and rounding would decide its side.
    thresholds = tree.threshold[is_split] + 1e-4
    return Cuts(tree.feature[is_split].astype(np.int32), thresholds.astype(np.float32))
