"""The classical learners against scikit-learn, MiniSom and NumPy loops, for the same steps."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.metrics import pairwise_distances_argmin, r2_score

import xpnn
from xpnn.bench.interfaces import data
from xpnn.bench.interfaces.case import Case, Job, Rival
from xpnn.bench.interfaces.mlp_cases import Loader

_MNIST_ROWS = 10_000
_DESCENT_STEPS = 1000


def digits(folder: Path | None) -> data.Split:
    return data.Split(*xpnn.datasets.load_digits()).converted(np.float64)


def mnist(folder: Path | None) -> data.Split:
    split = data.mnist(folder)
    return split._replace(x=split.x[:_MNIST_ROWS], y=split.y[:_MNIST_ROWS])


def _scored(call: Callable[[], Any], score: Callable[[Any], float], repeats: int = 1) -> Job:
    """A job whose score is of what its last call returned."""
    last: dict[str, Any] = {}
    return Job(lambda: last.update(result=call()), lambda: score(last["result"]), repeats)


def _fit(is_peer: bool, folder: Path | None, load: Loader, name: str, **options: Any) -> Job:
    x, y, x_test, y_test = load(folder)
    model = getattr(linear_model if is_peer else xpnn, name)(**options)
    repeats = 20 if x.size < 200_000 else 1
    return Job(partial(model.fit, x, y), partial(model.score, x_test, y_test), repeats)


def _descent(is_peer: bool, folder: Path | None, load: Loader) -> Job:
    (x, y, x_test, y_test), rate = load(folder), 0.1

    def ours() -> tuple[np.ndarray, float]:
        options: Any = {"learning_rate": rate, "max_iter": _DESCENT_STEPS, "tol": None}
        model = xpnn.LinearRegression(solver="gd", **options).fit(x, y)
        return model.coef_, model.intercept_

    def loop() -> tuple[np.ndarray, float]:
        weights, bias = np.zeros(x.shape[1]), 0.0
        for _ in range(_DESCENT_STEPS):
            error = x @ weights + bias - y
            weights -= 2 * rate / len(x) * (error @ x)
            bias -= 2 * rate * error.mean()
        return weights, bias

    return _scored(loop if is_peer else ours, lambda w: r2_score(y_test, x_test @ w[0] + w[1]))


def _hebbian(is_peer: bool, folder: Path | None, load: Loader, rule: str, units: int) -> Job:
    x, _, x_test, _ = load(folder)
    start = np.linalg.qr(np.random.default_rng(0).normal(size=(x.shape[1], units)))[0].T
    rate, epochs = 0.02 / float(x.var(axis=0).sum()), 2

    def ours() -> np.ndarray:
        options: Any = {"learning_rate": rate, "epochs": epochs, "init": start, "shuffle": False}
        return xpnn.HebbianLearner(units, rule=rule, **options).fit(x).components_

    def loop() -> np.ndarray:
        w, centred = start.astype(x.dtype, order="C"), x - x.mean(axis=0)
        for _ in range(epochs):
            for sample in centred:
                y = (w @ sample)[:, None]
                w += rate * y * (sample if rule == "hebb" else sample - (y * w).cumsum(axis=0))
        return w

    def share_of_variance(w: np.ndarray) -> float:
        return (x_test @ np.linalg.qr(w.T)[0]).var(axis=0).sum() / x_test.var(axis=0).sum()

    return _scored(loop if is_peer else ours, share_of_variance)


def _map(is_peer: bool, folder: Path | None, load: Loader, side: int, steps: int) -> Job:
    """MiniSom always keeps float64 weights, so both sides get float64 data."""
    x, _, x_test, _ = load(folder).converted(np.float64)
    x = x[:steps]
    start = np.random.default_rng(0).choice(x, (side, side))
    epochs = steps // len(x)

    def ours() -> np.ndarray:
        options: Any = {"epochs": epochs, "final_sigma": 1, "init": start, "shuffle": False}
        return xpnn.SelfOrganizingMap(side, side, **options).fit(x).weights_

    def theirs() -> np.ndarray:
        from minisom import MiniSom

        decays = {
            "decay_function": "linear_decay_to_zero",
            "sigma_decay_function": "inverse_decay_to_one",
        }
        som = MiniSom(side, side, x.shape[1], sigma=side / 2, **decays)
        som.get_weights()[:] = start
        som.train(x, epochs * len(x))
        return som.get_weights()

    def share_of_variance(weights: np.ndarray) -> float:
        units = weights.reshape(side * side, -1)
        nearest = units[pairwise_distances_argmin(x_test, units)]
        return 1 - np.square(x_test - nearest).sum(axis=1).mean() / x_test.var(axis=0).sum()

    return _scored(theirs if is_peer else ours, share_of_variance)


def _case(
    kind: str,
    load: Loader,
    description: str,
    peer: str | tuple[Rival, ...],
    job: Callable[..., Job],
    **options: Any,
) -> Case:
    return Case(f"{kind}-{load.__name__}", description, peer, partial(job, load=load, **options))


_EVERY_EPOCH = {"name": "Perceptron", "max_iter": 20, "tol": None}
# It can train each class's perceptron in a thread of its own.
_BY_CLASS = (
    Rival("scikit-learn", "scikit-learn"),
    Rival("scikit-learn-jobs", "scikit-learn", {"n_jobs": -1}),
)

CASES = [
    *(
        _case("linear", load, "least squares", "scikit-learn", _fit, name="LinearRegression")
        for load in (data.iris, data.housing, mnist)
    ),
    _case("descent", data.housing, f"{_DESCENT_STEPS:,} full-batch steps", "numpy", _descent),
    *(
        _case("perceptron", load, "up to 20 epochs", _BY_CLASS, _fit, **_EVERY_EPOCH)
        for load in (data.iris, data.adult, mnist)
    ),
    _case("hebb", digits, "1 unit, 2 epochs", "numpy", _hebbian, rule="hebb", units=1),
    _case("oja", digits, "1 unit, 2 epochs", "numpy", _hebbian, rule="oja", units=1),
    _case("sanger", mnist, "8 units, 2 epochs", "numpy", _hebbian, rule="sanger", units=8),
    *(
        _case("som", load, f"{side}x{side} map", "minisom", _map, side=side, steps=steps)
        for load, side, steps in (
            (data.housing, 20, 10_000),
            (digits, 10, 10_000),
            (mnist, 20, 3000),
        )
    ),
]
