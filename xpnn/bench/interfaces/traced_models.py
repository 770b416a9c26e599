"""Models that no stack of built-in layers can express, each written once for every library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xpnn.bench.interfaces import data
from xpnn.bench.layers import Dense
from xpnn.bench.networks import Architecture
from xpnn.bench.problem import SEED, Parameters, Problem
from xpnn.bench.workloads import Workload

Function = Callable[..., Any]
Data = tuple[np.ndarray, np.ndarray]

VISCOSITY = 0.01 / math.pi
FREQUENCY = 30.0
NODES, NODE_FEATURES = 32, 16


class Library(NamedTuple):
    """What the libraries spell differently."""

    xp: Any
    """The module that has `exp`, `sin` and `tanh`."""
    relu: Function
    softplus: Function
    noise_like: Function
    derivatives: Function
    """From a function u and rows of (t, x): u, u_t, u_x and u_xx there."""


@dataclass(frozen=True, kw_only=True)
class Model(Workload):
    forward: Function
    """Of the library, the dense layers as functions, and a batch."""
    criterion: Function
    """Of the library, the targets and the outputs: a loss for each row."""
    load: Callable[[int, Path | None], Data]
    """From the number of rows, and the data folder."""
    rate: float = 1e-3
    hidden_gain: float = 1.0
    """Multiplies the first weights of every layer but the first."""

    @property
    def learning_rate(self) -> float:
        return self.rate

    def problem(self, folder: Path | None) -> Problem:
        random, parameters = np.random.default_rng(SEED), Parameters()
        for layer in self.architecture.layers:
            shape, width = layer.parameter_shapes
            spread = (self.hidden_gain if parameters else 1) / math.sqrt(shape[0])
            arrays = random.normal(0, spread, shape), np.zeros(width)
            parameters.append(tuple(array.astype(self.dtype) for array in arrays))
        x, y = (array.astype(self.dtype) for array in self.load(self.rows, folder))
        return Problem(self, self.name, x, y, parameters)

    def mean_loss(
        self, library: Library, dense: Function, arrays: Sequence[Any], x: Any, y: Any
    ) -> Any:
        """`dense(x, weights, bias)` is a layer, and `arrays` are all weights and biases in turn."""
        pairs = zip(arrays[::2], arrays[1::2], strict=True)
        layers = [partial(_applied, dense, *pair) for pair in pairs]
        return self.criterion(library, y, self.forward(library, layers, x)).mean()


def _applied(dense: Function, weights: Any, bias: Any, x: Any) -> Any:
    return dense(x, weights, bias)


def _vae(library: Library, layers: list[Function], x: Any) -> Any:
    encode, to_mean, to_log_variance, decode, to_logits = layers
    hidden = library.relu(encode(x))
    mean, log_variance = to_mean(hidden), to_log_variance(hidden)
    code = mean + library.xp.exp(log_variance / 2) * library.noise_like(mean)
    return to_logits(library.relu(decode(code))), mean, log_variance


def _negative_elbo(library: Library, x: Any, outputs: Any) -> Any:
    logits, mean, log_variance = outputs
    divergence = (mean**2 + library.xp.exp(log_variance) - log_variance - 1).sum(-1) / 2
    return (library.softplus(logits) - x * logits).sum(-1) + divergence


def _digits(rows: int, folder: Path | None) -> Data:
    x = data.mnist(folder).x[:rows]
    return x, x


def _burgers(library: Library, layers: list[Function], points: Any) -> Any:
    """What is left of Burgers' equation, by a solution that meets its start and its edges."""

    def solution(points: Any) -> Any:
        hidden, t, x = points, points[:, 0], points[:, 1]
        for layer in layers[:-1]:
            hidden = library.xp.tanh(layer(hidden))
        return t * (1 - x**2) * layers[-1](hidden)[:, 0] - library.xp.sin(math.pi * x)

    u, u_t, u_x, u_xx = library.derivatives(solution, points)
    return (u_t + u * u_x - VISCOSITY * u_xx)[:, None]


def _points(rows: int, folder: Path | None) -> Data:
    return np.random.default_rng(SEED).uniform((0, -1), 1, (rows, 2)), np.zeros((rows, 1))


def _siren(library: Library, layers: list[Function], x: Any) -> Any:
    for layer in layers[:-1]:
        x = library.xp.sin(FREQUENCY * layer(x))
    return layers[-1](x)


def _pixels(rows: int, folder: Path | None) -> Data:
    """Rings of three colours, which grow finer outwards."""
    places = np.random.default_rng(SEED).uniform(-1, 1, (rows, 2))
    return places, np.sin((places**2).sum(1, keepdims=True) * [20, 40, 60])


def _graph_network(library: Library, layers: list[Function], graphs: Any) -> Any:
    links, nodes = graphs[:, :, :NODES], graphs[:, :, NODES:]
    for layer in layers[:-1]:
        nodes = library.relu(layer(links @ nodes))
    return layers[-1](nodes.mean(1))


def _graphs(rows: int, folder: Path | None) -> Data:
    """A node's row is its normalised links, then its features. The target needs both."""
    random = np.random.default_rng(SEED)
    links = random.random((rows, NODES, NODES)) < 0.05
    links = links | links.mT | np.eye(NODES, dtype=bool)
    degrees = links.sum(-1, keepdims=True)
    links = links / np.sqrt(degrees * degrees.mT)
    nodes = random.normal(size=(rows, NODES, NODE_FEATURES))
    y = np.abs(links @ nodes)[:, :, :1].mean(1)
    return np.concatenate([links, nodes], -1), (y - y.mean()) / y.std()


def _squared_error(library: Library, y: Any, output: Any) -> Any:
    return ((output - y) ** 2).mean(-1)


def _model(name: str, title: str, shapes: Any, batch_size: int, steps: int, **fields: Any) -> Model:
    network = Architecture(title, (), tuple(Dense(*shape) for shape in shapes))
    fields.setdefault("criterion", _squared_error)
    return Model(name, (), batch_size, steps, network=network, **fields)


MODELS = {
    model.name: model
    for model in (
        _model(
            "vae",
            "a VAE, 784-200-16 and back",
            [(784, 200), (200, 16), (200, 16), (16, 200), (200, 784)],
            128,
            100,
            forward=_vae,
            criterion=_negative_elbo,
            load=_digits,
        ),
        _model(
            "pinn",
            "Burgers' equation, 2-32-32-32-1",
            pairwise((2, 32, 32, 32, 1)),
            256,
            200,
            forward=_burgers,
            load=_points,
        ),
        _model(
            "siren",
            "a SIREN, 2-128-128-128-3",
            pairwise((2, 128, 128, 128, 3)),
            1024,
            64,
            forward=_siren,
            load=_pixels,
            rate=1e-4,
            hidden_gain=math.sqrt(2) / FREQUENCY,
        ),
        _model(
            "graph",
            f"a GCN, 16-64-64-64-1 on graphs of {NODES} nodes",
            pairwise((NODE_FEATURES, 64, 64, 64, 1)),
            32,
            100,
            forward=_graph_network,
            load=_graphs,
        ),
    )
}
