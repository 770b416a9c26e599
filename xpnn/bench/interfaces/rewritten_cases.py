"""What xpnn's freer ways cost, against xpnn itself: `step` for `fit`, and NumPy for its layers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import xpnn
from xpnn.bench import layers
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.interfaces.case import Case, Job
from xpnn.bench.interfaces.traced_cases import model_loss, traced_network
from xpnn.bench.interfaces.traced_models import MODELS, Function, Model
from xpnn.bench.problem import SEED, make_problem, training_loss
from xpnn.bench.workloads import WORKLOADS, Workload

_STEPS = 1000  # a call, so that its milliseconds are a step's microseconds
_ACTIVATIONS: dict[str, Function] = {
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "gelu": xpnn.gelu,
}


def _stepping(is_peer: bool, folder: Path | None, workload: Workload) -> Job:
    score: Function = training_loss
    if isinstance(workload, Model):
        problem, score = workload.problem(folder), model_loss
        (net, parameters), optimizer = traced_network(problem), xpnn.Adam(workload.rate)
    else:
        built: Any = XpnnTrainer(problem := make_problem(workload, folder), "cpu")
        net, parameters, optimizer = built.network, built.parameters, built.optimizer
    x, y, epochs = problem.x, problem.y, workload.epochs_per_round
    parts = (np.split(array, workload.steps_per_epoch) for array in (x, y))
    batches = list(zip(*parts, strict=True)) * epochs

    def by_step() -> None:
        for inputs, targets in batches:
            net.step(inputs, targets, optimizer)

    def by_fit() -> None:
        size = workload.batch_size
        net.fit(x, y, epochs, size, optimizer=optimizer, shuffle=False, verbose=False)

    return Job(by_fit if is_peer else by_step, lambda: score(problem, parameters()))


def _dense(x: Any, weights: Any, bias: Any) -> Any:
    return x @ weights + bias


def _layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    spread = np.sqrt(x.var(-1, keepdims=True) + layers.NORM_EPSILON)
    return (x - x.mean(-1, keepdims=True)) / spread * gain + bias


def _attend(heads: int, x: Any, *own: Any) -> Any:
    count, length, width = x.shape
    parts = np.split(_dense(x, *own[:2]), 3, axis=-1)
    q, k, v = (part.reshape(count, length, heads, -1).swapaxes(1, 2) for part in parts)
    scores = q @ k.swapaxes(2, 3) / math.sqrt(width // heads)
    shares = xpnn.softmax(np.where(np.tri(length, dtype=bool), scores, -np.inf))
    return _dense((shares @ v).swapaxes(1, 2).reshape(x.shape), *own[2:])


def _function_of(layer: layers.Layer) -> Function:
    match layer:
        case layers.Dense():
            return _dense
        case layers.Activation(name):
            return _ACTIVATIONS[name]
        case layers.LayerNorm():
            return _layer_norm
        case layers.Positions():
            return np.add
        case layers.Attention(_, heads):
            return partial(_attend, heads)
    raise TypeError(f"unknown layer {layer}")


class _InNumPy(xpnn.BaseLayer):
    """The layers described, with declared parameters and no `backward`."""

    def __init__(self, described: Sequence[layers.Layer], arrays: list[np.ndarray]) -> None:
        self.function = layers.chain(described, _function_of)
        self.names = [f"array_{index}" for index in range(len(arrays))]
        for name, array in zip(self.names, arrays, strict=True):
            self.add_parameter(name, array)

    def forward(self, x: Any) -> Any:
        return self.function([getattr(self, name) for name in self.names], x)


def _in_numpy(is_peer: bool, folder: Path | None, workload: Workload) -> Job:
    ours = XpnnTrainer(problem := make_problem(workload, folder), "cpu")
    if not is_peer:
        kept = int(workload.has(layers.Embedding))
        arrays = [array for own in problem.initial_parameters[kept:] for array in own]
        layer = _InNumPy(workload.architecture.layers[kept:], arrays)
        stack = [*XpnnTrainer(problem, "cpu").network.layers[:kept], layer]
        ours.network = xpnn.Network(stack, workload.loss, device="cpu", seed=SEED)
        ours.compared = [own for one in stack for own in one.named_parameters().values()]
    call = partial(ours.train, workload.epochs_per_round)
    return Job(call, lambda: training_loss(problem, ours.parameters()))


def _case(kind: str, what: str, job: Callable[..., Job], workload: Workload) -> Case:
    size = f"{workload.architecture.description}, batch {workload.batch_size}"
    description = f"{workload.steps_per_round:,} steps {what}: {size}"
    return Case(f"{kind}-{workload.name}", description, "xpnn", partial(job, workload=workload))


def _lengthened(workload: Workload) -> Workload:
    steps = max(one for one in range(1, workload.steps_per_epoch + 1) if _STEPS % one == 0)
    return replace(workload, steps_per_epoch=steps, epochs_per_round=_STEPS // steps)


_STEPPED = [*(WORKLOADS[name] for name in ("online", "tabular", "default")), MODELS["pinn"]]
_REWRITTEN = ("online", "tabular", "default", "medium", "wide", "transformer")

CASES = [
    *(_case("step", "against fit's", _stepping, _lengthened(one)) for one in _STEPPED),
    *(_case("numpy", "against built-in layers", _in_numpy, WORKLOADS[name]) for name in _REWRITTEN),
]
