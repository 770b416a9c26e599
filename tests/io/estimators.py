"""Small fitted estimators, and the table that they learn."""

import datetime as dt
import warnings
from functools import cache

import numpy as np

import xpnn
from tests.support import normal

ROWS = 120
X = normal(ROWS, 3)
Y = np.exp(2.8 + X[:, 0] / 4 - X[:, 1] / 8)
LABELS = np.array(["low", "möre", "most"], object)[np.digitize(Y, [15, 19])]
# Two columns have names that an ONNX graph wants for itself.
FRAME = {
    "area": [None if row % 11 == 0 else 60 + 20 * x for row, x in enumerate(X[:, 0].tolist())],
    "town": ["Ayr", " Rye", None, "\tDeal"] * (ROWS // 4),
    "label": [3, 7, 3] * (ROWS // 3),
    "Cast_0_0": (X[:, 1] > 0).tolist(),
    "sold": [str(dt.datetime(2020, 1, 1) + dt.timedelta(hours=107 * row)) for row in range(ROWS)],
}


def quick(kind, **options):
    """L-BFGS on so few rows compiles nothing."""
    return kind(
        **{"hidden_layer_sizes": 5, "solver": "lbfgs", "max_iter": 5, "random_state": 0} | options
    )


@cache
def tabular(kind):
    model = getattr(xpnn, kind)("fast", categorical_features=["label"], random_state=0)
    with warnings.catch_warnings(action="ignore"):
        table = FRAME | {"id": range(ROWS)}
        return model.fit(table, Y if kind == "TabularRegressor" else LABELS)
