"""xpnn through its public `fit`, input checks included."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

import xpnn
from xpnn.backend.arrays import to_device, to_host
from xpnn.backend.cuda.cards import FALLBACK
from xpnn.bench import layers
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import SEED, Parameters, Problem
from xpnn.bench.workloads import MOMENTUM, WEIGHT_DECAY
from xpnn.layers.base import walk
from xpnn.optimizers import Optimizer
from xpnn.parameter import Parameter

_OPTIMIZERS: dict[str, Callable[[float], Optimizer]] = {
    "adam": xpnn.Adam,
    "sgd": xpnn.SGD,
    "momentum": partial(xpnn.SGD, momentum=MOMENTUM),
    "adamw": partial(xpnn.AdamW, weight_decay=WEIGHT_DECAY),
    "rmsprop": xpnn.RMSprop,
}


class Scale(xpnn.BaseLayer):
    """A user's layer, in array code."""

    def __init__(self, size: int) -> None:
        self.add_parameter("gain", np.ones(size))

    def forward(self, x: np.ndarray) -> np.ndarray:
        self.x = x
        return x * self.gain

    def backward(self, output_error: np.ndarray, lr: float | None = None) -> np.ndarray:
        self.gradients["gain"] = (output_error * self.x).sum(axis=0)
        return output_error * self.gain


# Each takes its description's fields, in order.
_LAYERS: dict[type[layers.Layer], Callable[..., xpnn.BaseLayer]] = {
    layers.Dense: xpnn.FCLayer,
    layers.Activation: xpnn.ActivationLayer,
    layers.Scale: Scale,
    layers.Conv: lambda *settings: xpnn.Conv2D(*settings[:-1]),  # it always has a bias
    layers.MaxPool: xpnn.MaxPool2D,
    layers.GlobalAvgPool: xpnn.GlobalAvgPool,
    layers.Flatten: xpnn.Flatten,
    layers.BatchNorm: xpnn.BatchNorm,
    layers.LayerNorm: xpnn.LayerNorm,
    layers.Embedding: xpnn.Embedding,
    layers.Positions: xpnn.PositionEmbedding,
    layers.Attention: partial(xpnn.MultiHeadAttention, causal=True),
    layers.Lstm: xpnn.LSTM,
    layers.Residual: lambda main, shortcut: xpnn.Residual(_build(main), _build(shortcut)),
}


def _build(described: Sequence[layers.Layer]) -> list[xpnn.BaseLayer]:
    return [_LAYERS[type(layer)](*vars(layer).values()) for layer in described]


def _described_parameters(built: list[xpnn.BaseLayer], like: Parameters) -> Iterator[Parameter]:
    """Leaves out running statistics, and a bias that a batch norm cancels."""
    owners = [layer for layer in walk(built) if layer.named_parameters() and not layer.sublayers]
    for layer, arrays in zip(owners, like, strict=True):
        yield from list(layer.named_parameters().values())[: len(arrays)]


class XpnnTrainer(Trainer):
    def __init__(self, problem: Problem, device: str, compiled: bool = True) -> None:
        super().__init__(problem)
        workload, self.device = problem.workload, device
        built = _build(workload.architecture.layers)
        self.compared = list(_described_parameters(built, problem.initial_parameters))
        initial = [array for own in problem.initial_parameters for array in own]
        for parameter, array in zip(self.compared, initial, strict=True):
            parameter.assign(array, "an initial parameter")
        precision = workload.precision
        with warnings.catch_warnings(record=True, action="always") as caught:
            self.network = xpnn.Network(
                built,
                loss=workload.loss,
                device=device,
                dtype=workload.dtype,
                precision="full" if (device, precision) == ("cpu", "tf32") else precision,
                seed=SEED,
                compiled=compiled,
            )
        self.notes += [str(warning.message) for warning in caught]
        # Like the peers, it starts with the data on its device.
        self.x, self.y = to_device(problem.x, device), to_device(problem.y, device)
        self.optimizer = _OPTIMIZERS[workload.optimizer](workload.learning_rate)

    def compile(self) -> None:
        XpnnTrainer(self.problem, self.device).train(1)

    def train(self, epochs: int) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", FALLBACK)  # that time would not be the kernels'
            self.network.fit(
                self.x,
                self.y,
                epochs=epochs,
                batch_size=self.problem.workload.batch_size,
                optimizer=self.optimizer,
                shuffle=self.problem.workload.shuffle,
                verbose=False,
            )

    def parameters(self) -> Parameters:
        return self.problem.grouped(to_host(parameter.value) for parameter in self.compared)


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    return {"fit": XpnnTrainer(problem, device)}
