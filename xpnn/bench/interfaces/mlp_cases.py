"""`MLPClassifier` and `MLPRegressor` against scikit-learn's, on the same data and settings."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from sklearn import neural_network
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import xpnn
from xpnn.bench.interfaces import data
from xpnn.bench.interfaces.case import Case, Job

Loader: TypeAlias = Callable[[Path | None], data.Split]

_STREAM_ROWS = 32


def _estimator(is_peer: bool, split: data.Split, epochs: int, **options: Any) -> Any:
    """With no rule to stop by, both sides run every epoch."""
    name = "MLPRegressor" if split.y.dtype.kind == "f" else "MLPClassifier"
    kind = getattr(neural_network if is_peer else xpnn, name)
    mlp = kind(max_iter=epochs, tol=0, n_iter_no_change=np.inf, random_state=0, **options)
    needs_encoder = is_peer and hasattr(split.x, "columns")
    return make_pipeline(data.table_encoder(), mlp) if needs_encoder else mlp


def _job(mlp: Any, split: data.Split, call: Callable[[], object], repeats: int = 1) -> Job:
    return Job(call, lambda: mlp.score(split.x_test, split.y_test), repeats)


def _fit(
    is_peer: bool,
    folder: Path | None,
    load: Loader,
    epochs: int,
    dtype: str | None = None,
    solver: str = "adam",
) -> Job:
    split = load(folder)
    if dtype is not None:
        split = split.converted(partial(np.ascontiguousarray, dtype=dtype))
    mlp = _estimator(is_peer, split, epochs, solver=solver)
    return _job(mlp, split, partial(mlp.fit, split.x, split.y))


def _partial_fit(is_peer: bool, folder: Path | None, load: Loader) -> Job:
    split = load(folder)
    mlp = _estimator(is_peer, split, 1)
    options = {} if split.y.dtype.kind == "f" else {"classes": np.unique(split.y)}
    starts = range(0, len(split.y) - _STREAM_ROWS, _STREAM_ROWS)
    batches = itertools.cycle(slice(start, start + _STREAM_ROWS) for start in starts)

    def call() -> None:
        rows = next(batches)
        mlp.partial_fit(split.x[rows], split.y[rows], **options)

    return _job(mlp, split, call, repeats=200)


def _predict(is_peer: bool, folder: Path | None, load: Loader, rows: int | None) -> Job:
    split = load(folder)
    mlp = _estimator(is_peer, split, 2).fit(split.x, split.y)
    return _job(mlp, split, partial(mlp.predict, split.x_test[:rows]), 200 if rows else 10)


def _grid_search(is_peer: bool, folder: Path | None) -> Job:
    split = data.housing(folder)
    grid = {"alpha": [1e-4, 1e-2], "hidden_layer_sizes": [(100,), (64, 64)]}
    search = GridSearchCV(_estimator(is_peer, split, 20), grid, cv=3, n_jobs=2)
    return _job(search, split, partial(search.fit, split.x, split.y))


def _case(name: str, description: str, prepare: Callable[..., Job], **options: Any) -> Case:
    return Case(name, description, "scikit-learn", partial(prepare, **options))


_EPOCHS = {data.mnist: 20, data.housing: 50, data.adult: 20, data.iris: 200}
_PREDICTED = {"housing": data.housing, "mnist": data.mnist, "frame": data.adult_frame}

CASES = [
    *(
        _case(
            f"fit-{load.__name__}-{dtype}",
            f"fit, {epochs} epochs",
            _fit,
            load=load,
            epochs=epochs,
            dtype=dtype,
        )
        for load, epochs in _EPOCHS.items()
        for dtype in ("float32", "float64")
    ),
    _case("fit-sparse-narrow", "adult as CSR, 20 epochs", _fit, load=data.adult_sparse, epochs=20),
    _case("fit-sparse-wide", "synthetic text, 5 epochs", _fit, load=data.text, epochs=5),
    _case("fit-frame", "raw adult, 20 epochs", _fit, load=data.adult_frame, epochs=20),
    *(
        _case(f"lbfgs-{load.__name__}", "20 iterations", _fit, load=load, epochs=20, solver="lbfgs")
        for load in (data.housing, data.iris, data.text)
    ),
    *(
        _case(f"partial-fit-{load.__name__}", f"{_STREAM_ROWS} rows", _partial_fit, load=load)
        for load in (data.housing, data.mnist)
    ),
    *(
        _case(f"predict-{count}-{name}", description, _predict, load=load, rows=rows)
        for count, description, rows in (("one", "one row", 1), ("many", "the test rows", None))
        for name, load in {**_PREDICTED, "text": data.text}.items()
    ),
    _case("grid-search", "housing, 13 fits, 2 jobs", _grid_search),
]
