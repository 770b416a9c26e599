"""`Network`'s other ways in, on the main benchmark's problems and against its tuned peers."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from xpnn.bench import layers
from xpnn.bench.contenders import Contender
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.interfaces import data, tuned
from xpnn.bench.interfaces.case import Case, Job
from xpnn.bench.problem import Problem, make_problem, training_loss
from xpnn.bench.worker import WARM_UP_EPOCHS
from xpnn.bench.workloads import WORKLOADS, Workload

_TABULAR, _DEFAULT = WORKLOADS["tabular"], WORKLOADS["default"]
_DIGITS = replace(WORKLOADS["online"], name="digits", shuffle=False)
_XOR = replace(_DIGITS, name="xor", widths=(2, 30, 1), steps_per_epoch=4, epochs_per_round=2000)


def _training(
    is_peer: bool, folder: Path | None, workload: Workload, contender: Contender | None = None
) -> Job:
    problem = make_problem(workload, folder)
    if contender:
        return tuned.training(contender, problem, training_loss)
    ours = XpnnTrainer(problem, "cpu")
    ours.train(WARM_UP_EPOCHS)
    call = partial(ours.train, workload.epochs_per_round)
    return Job(call, lambda: training_loss(problem, ours.parameters()))


def _textbook_problem(workload: Workload, folder: Path | None) -> Problem:
    if workload.name == "xor":
        x, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([[0], [1], [1], [0]])
    else:
        x, labels, *_ = (part[: workload.rows] for part in data.mnist(folder))
        y = np.eye(10)[labels]
    return replace(make_problem(workload), x=x.astype(workload.dtype), y=y.astype(workload.dtype))


def _as_one_epoch(problem: Problem) -> Problem:
    """The same steps in the same order, so that a peer pays for one call and not one an epoch."""
    workload = problem.workload
    x, y = (np.tile(array, (workload.epochs_per_round, 1)) for array in (problem.x, problem.y))
    whole = replace(workload, steps_per_epoch=workload.steps_per_round, epochs_per_round=1)
    return replace(problem, workload=whole, x=x, y=y)


def _textbook(
    is_peer: bool, folder: Path | None, workload: Workload, contender: Contender | None = None
) -> Job:
    problem = _textbook_problem(workload, folder)
    if contender:
        return tuned.training(contender, _as_one_epoch(problem), training_loss)
    ours, x, y = XpnnTrainer(problem, "cpu"), problem.x[:, None], problem.y[:, None]
    train = partial(ours.network.train, x, y, lr=workload.learning_rate, verbose=False)
    train(WARM_UP_EPOCHS * workload.epochs_per_round)
    call = partial(train, workload.epochs_per_round)
    return Job(call, lambda: training_loss(problem, ours.parameters()))


def _evaluate(
    is_peer: bool, folder: Path | None, workload: Workload, contender: Contender | None = None
) -> Job:
    problem = make_problem(workload, folder)
    if contender is None:
        call: Any = partial(XpnnTrainer(problem, "cpu").network.evaluate, problem.x, problem.y)
    elif contender.name == "numpy":
        call = partial(_loss_by_numpy, problem, np.arange(workload.rows))
    else:
        call = _loss_by_library(contender, problem)
    return Job(call, call, 2000 if workload.rows < 1000 else 20)


def _loss_by_numpy(problem: Problem, rows: np.ndarray) -> float:
    (first, bias), *others = problem.initial_parameters
    output = problem.x @ first
    output += bias
    for weights, shift in others:
        output = np.maximum(output, 0, out=output) @ weights
        output += shift
    if problem.workload.loss == "mse":
        miss = (output - problem.y).ravel()
        return float(miss @ miss) / len(miss)
    output -= output.max(axis=1, keepdims=True)
    return float(np.mean(np.log(np.exp(output).sum(axis=1)) - output[rows, problem.y]))


def _loss_by_library(contender: Contender, problem: Problem) -> Callable[[], float]:
    trainer, *_ = importlib.import_module(contender.module).variants(problem, "cpu").values()
    if contender.name == "torch":
        trainer.apply_settings()
        return lambda: trainer.loss(trainer.tensors, trainer.x, trainer.y).item()
    import jax

    loss, (parameters, _) = jax.jit(trainer.loss), trainer.state
    return lambda: float(loss(parameters, trainer.x, trainer.y))


def _with_scale(workload: Workload) -> Workload:
    """A user's layer follows the first activation."""
    network = workload.architecture
    stack = *network.layers[:2], layers.Scale(workload.widths[1]), *network.layers[2:]
    return replace(workload, network=replace(network, layers=stack), epochs_per_round=1)


def _case(name: str, what: str, job: Callable[..., Job], workload: Workload, *peers: str) -> Case:
    description = f"{what}, {'-'.join(map(str, workload.widths))}, {workload.rows:,} rows"
    return Case(
        name, description, tuned.rivals(*tuned.JAX, *peers), partial(job, workload=workload)
    )


_CUSTOM = "an epoch with a user's layer"
_EAGER, _TORCH = ("numpy", "torch"), ("torch", "torch-compile")
_IN_FLOAT64 = {"small": _TABULAR, "large": _DEFAULT}

CASES = [
    _case("evaluate-small", "the loss", _evaluate, replace(_TABULAR, steps_per_epoch=1), *_EAGER),
    _case("evaluate-large", "the loss", _evaluate, replace(_DEFAULT, steps_per_epoch=50), *_EAGER),
    _case("train-xor", "2,000 epochs", _textbook, _XOR, "numpy"),
    _case("train-digits", "3 epochs", _textbook, _DIGITS, "numpy"),
    _case("custom-small", _CUSTOM, _training, _with_scale(_TABULAR), *_TORCH),
    _case("custom-large", _CUSTOM, _training, _with_scale(_DEFAULT), *_TORCH),
    *(
        _case(
            f"float64-{size}",
            f"{workload.epochs_per_round} epochs",
            _training,
            replace(workload, dtype="float64"),
            *("numpy", *_TORCH),
        )
        for size, workload in _IN_FLOAT64.items()
    ),
]
