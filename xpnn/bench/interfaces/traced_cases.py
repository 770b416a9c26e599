"""Models that are only a `forward` in NumPy, against the same in JAX and in compiled PyTorch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import xpnn
from xpnn.bench.contenders import Contender
from xpnn.bench.interfaces import tuned
from xpnn.bench.interfaces.case import Case, Job
from xpnn.bench.interfaces.traced_models import MODELS, Function, Library, Model
from xpnn.bench.problem import SEED, Parameters, Problem
from xpnn.bench.worker import WARM_UP_EPOCHS

_RIVALS = (
    *tuned.rivals(*tuned.JAX, module=f"{__package__}.traced_jax"),
    *tuned.rivals("torch-compile", module=f"{__package__}.traced_torch"),
)
_STEP = 1e-4  # of the score's finite differences, which are in float64


def _by_grad(u: Function, points: Any) -> Any:
    slopes = xpnn.grad(u)(points)
    curves = xpnn.grad(lambda at: xpnn.grad(u)(at)[:, 1])(points)
    return u(points), slopes[:, 0], slopes[:, 1], curves[:, 1]


def _by_differences(u: Function, points: np.ndarray) -> Any:
    (later, right), (earlier, left) = (
        [u(points + step) for step in sign * _STEP * np.eye(2)] for sign in (1, -1)
    )
    here = u(points)
    slopes = (later - earlier) / (2 * _STEP), (right - left) / (2 * _STEP)
    return here, *slopes, (left + right - 2 * here) / _STEP**2


_TRACED = Library(np, xpnn.relu, xpnn.softplus, lambda x: xpnn.random.normal(x.shape), _by_grad)


class _ModelLayer(xpnn.BaseLayer):
    def __init__(self, function: Function, parameters: Parameters) -> None:
        self.function, self.dense = function, dense_layers(parameters)

    def forward(self, x: Any) -> Any:
        return self.function(_TRACED, self.dense, x)


def dense_layers(parameters: Parameters) -> list[Any]:
    layers = [xpnn.FCLayer(*weights.shape) for weights, _ in parameters]
    for layer, (weights, bias) in zip(layers, parameters, strict=True):
        layer.weights, layer.bias = weights, bias
    return layers


def traced_network(problem: Problem) -> tuple[xpnn.Network, Callable[[], Parameters]]:
    """And a function that reads its weights."""
    model: Any = problem.workload
    layer = _ModelLayer(model.forward, problem.initial_parameters)
    net = xpnn.Network([layer], partial(model.criterion, _TRACED), device="cpu", seed=SEED)
    return net, lambda: [(one.weights, one.bias) for one in layer.dense]


def model_loss(problem: Problem, parameters: Parameters) -> float:
    """By NumPy alone, in float64 and with the same noise, whoever trained the parameters."""
    model: Any = problem.workload
    random = np.random.default_rng(SEED)
    ramps = partial(np.maximum, 0), partial(np.logaddexp, 0)
    library = Library(np, *ramps, lambda x: random.normal(size=x.shape), _by_differences)
    arrays = [array.astype(float) for own in parameters for array in own]
    x = problem.x.astype(float)
    return model.mean_loss(library, lambda x, w, b: x @ w + b, arrays, x, problem.y)


def _training(
    is_peer: bool, folder: Path | None, model: Model, contender: Contender | None = None
) -> Job:
    problem, epochs = model.problem(folder), model.epochs_per_round
    if contender:
        return tuned.training(contender, problem, model_loss)
    net, parameters = traced_network(problem)
    options: dict[str, Any] = {"batch_size": model.batch_size, "shuffle": model.shuffle}
    options |= {"optimizer": xpnn.Adam(model.rate), "verbose": False}
    train = partial(net.fit, problem.x, problem.y, **options)
    train(epochs=WARM_UP_EPOCHS)  # as the peer has, to choose its variant
    return Job(partial(train, epochs=epochs), lambda: model_loss(problem, parameters()))


CASES = [
    Case(
        f"traced-{name}",
        f"{model.steps_per_round} steps of {model.architecture.description}, "
        f"batch {model.batch_size:,}",
        _RIVALS,
        partial(_training, model=model),
    )
    for name, model in MODELS.items()
]
