"""Each library with its default settings, and the form in which it wants a table."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import pandas as pd

import xpnn
from xpnn.bench.tables.folder import Table


class Entry(NamedTuple):
    """An estimator that is not yet fitted."""

    model: Any
    frame: Callable[[Any], Any] = lambda x: x
    """From a frame as it was read to the one that it takes. This is not timed."""
    row: Callable[[dict[str, Any]], Any] | None = None
    """From a raw row to the quickest thing that it can predict from. This is timed."""


def _as_text(x: Any, columns: list[str]) -> Any:
    return x.assign(**{name: x[name].map(str).astype(object).fillna("nan") for name in columns})


def tabular(effort: str, table: Table, seed: int) -> Entry:
    kind = xpnn.TabularRegressor if table.is_regression else xpnn.TabularClassifier
    settings: dict[str, Any] = {"random_state": seed, "device": "cpu", "verbose": False}
    return Entry(kind(effort, categorical_features=table.categorical, **settings), row=lambda x: x)


def _catboost(table: Table, threads: int) -> Entry:
    import catboost

    kind = catboost.CatBoostRegressor if table.is_regression else catboost.CatBoostClassifier
    names = table.categorical
    model = kind(cat_features=names, thread_count=threads, verbose=0, allow_writing_files=False)
    is_text = [name in names for name in table.x]

    def row(x: dict[str, Any]) -> list[Any]:
        return [str(cell) if text else cell for cell, text in zip(x.values(), is_text, strict=True)]

    return Entry(model, lambda x: _as_text(x, names), row)


def _lightgbm(table: Table, threads: int) -> Entry:
    import lightgbm

    kind = lightgbm.LGBMRegressor if table.is_regression else lightgbm.LGBMClassifier
    dtypes = {name: table.x[name].astype("category").dtype for name in table.categorical}
    plain = [f"x{place}" for place in range(table.x.shape[1])]  # it refuses some characters
    return Entry(
        kind(n_jobs=threads, verbose=-1), lambda x: x.astype(dtypes).set_axis(plain, axis=1)
    )


def _realmlp(table: Table, threads: int) -> Entry:
    """For classes it is set up for log loss, as its authors advise. It refuses numeric gaps."""
    import pytabkit

    settings = {"n_threads": threads, "device": "cpu", "random_state": 0, "verbosity": 0}
    if table.is_regression:
        model = pytabkit.RealMLP_TD_Regressor(**settings)
    else:
        model = pytabkit.RealMLP_TD_Classifier(
            use_ls=False, val_metric_name="cross_entropy", **settings
        )
    medians = table.x.drop(columns=table.categorical).median().fillna(0)
    dtypes = dict.fromkeys(table.categorical, pd.CategoricalDtype())
    return Entry(model, lambda x: _as_text(x.fillna(medians), table.categorical).astype(dtypes))


class Peer(NamedTuple):
    package: str
    enter: Callable[[Table, int], Entry]

    @property
    def is_installed(self) -> bool:
        return find_spec(self.package) is not None


PEERS = {
    "catboost": Peer("catboost", _catboost),
    "lightgbm": Peer("lightgbm", _lightgbm),
    "realmlp": Peer("pytabkit", _realmlp),
}
