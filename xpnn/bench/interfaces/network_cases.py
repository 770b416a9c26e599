"""`Network`'s other ways in, on the main benchmark's problems and against its tuned peers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import xpnn
from xpnn.bench import layers
from xpnn.bench.contenders import PEERS
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.interfaces.case import Case, Job
from xpnn.bench.problem import Parameters, Problem, make_problem, training_loss
from xpnn.bench.worker import TRIAL_EPOCHS, _Runner
from xpnn.bench.workloads import WORKLOADS, Workload

_TABULAR, _DEFAULT = WORKLOADS["tabular"], WORKLOADS["default"]
_ONLINE = replace(WORKLOADS["online"], shuffle=False)
_FOUR_ROWS = replace(_ONLINE, widths=(2, 30, 1), steps_per_epoch=4, epochs_per_round=2000)


def _training(
    is_peer: bool, folder: Path | None, workload: Workload, peer: str, is_textbook: bool = False
) -> Job:
    problem, epochs = make_problem(workload, folder), workload.epochs_per_round
    if is_peer:
        runner = _Runner(next(contender for contender in PEERS if contender.name == peer))
        runner.warm_up(problem)
        return Job(partial(runner.trainer.train, epochs), runner.loss)
    ours = XpnnTrainer(problem, "cpu")
    ours.train(1 + TRIAL_EPOCHS)  # as the peer has, to choose its variant
    x, y, rate = problem.x[:, None], problem.y[:, None], workload.learning_rate
    call = partial(ours.network.train, x, y, epochs, rate, verbose=False)
    return Job(
        call if is_textbook else partial(ours.train, epochs),
        lambda: training_loss(problem, ours.parameters()),
    )


def _evaluate(is_peer: bool, folder: Path | None, workload: Workload, peer: str) -> Job:
    problem = make_problem(workload, folder)
    if not is_peer:
        call: Any = partial(XpnnTrainer(problem, "cpu").network.evaluate, problem.x, problem.y)
    else:
        call = _loss_by_numpy(problem) if peer == "numpy" else _loss_by_torch(problem)
    return Job(call, call, 2000 if workload.rows < 1000 else 20)


def _loss_by_numpy(problem: Problem) -> Callable[[], float]:
    (first, bias), *others = problem.initial_parameters

    def mean_squared_error() -> float:
        output = problem.x @ first + bias
        for weights, shift in others:
            output = np.maximum(output, 0, out=output) @ weights
            output += shift
        miss = (output - problem.y).ravel()
        return float(miss @ miss) / len(miss)

    return mean_squared_error


def _loss_by_torch(problem: Problem) -> Callable[[], float]:
    from xpnn.bench.contenders.torch_eager import variants

    trainer: Any = next(iter(variants(problem, "cpu").values()))
    return lambda: trainer.loss(trainer.tensors, trainer.x, trainer.y).item()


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


def _custom_layer(is_peer: bool, folder: Path | None, workload: Workload, peer: str) -> Job:
    """A `Scale` follows the first activation."""
    problem, size = make_problem(workload, folder), workload.widths[1]
    if is_peer:
        return _scaled_in_torch(problem, size)
    ours = XpnnTrainer(problem, "cpu")
    ours.network.layers.insert(2, scale := Scale(size))
    return Job(partial(ours.train, 1), lambda: _scaled_loss(problem, ours.parameters(), scale.gain))


def _scaled_in_torch(problem: Problem, size: int) -> Job:
    import torch

    from xpnn.bench.contenders.torch_eager import EagerTrainer
    from xpnn.bench.contenders.torch_layers import function_of, styles

    def forward(tensors: list[torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        return rest(tensors[2:-1], first(tensors[:2], x) * tensors[-1])

    def epoch() -> None:
        theirs.threads = torch.get_num_threads()  # which the duel chooses
        theirs.train(1)

    (style,) = styles(problem.workload, "cpu").values()
    stack, build = problem.workload.architecture.layers, partial(function_of, style)
    first, rest = layers.chain(stack[:2], build), layers.chain(stack[2:], build)
    theirs: Any = EagerTrainer(problem, "cpu", 1, style, permute_first=False)
    theirs.forward, gain = forward, torch.ones(size)
    theirs.tensors.append(gain)
    theirs.leaves.append(gain.detach().requires_grad_())
    theirs.means.append(torch.zeros(size))
    theirs.mean_squares.append(torch.zeros(size))
    theirs.step_counts.append(torch.zeros(()))
    return Job(epoch, lambda: _scaled_loss(problem, theirs.parameters(), gain.numpy()))


def _scaled_loss(problem: Problem, parameters: Parameters, gain: np.ndarray) -> float:
    first, (weights, bias), *others = parameters
    return training_loss(problem, [first, (gain[:, None] * weights, bias), *others])


def _case(name: str, what: str, job: Callable[..., Job], workload: Workload, peer: str) -> Case:
    description = f"{what}, {'-'.join(map(str, workload.widths))}, {workload.rows:,} rows"
    return Case(name, description, peer, partial(job, workload=workload, peer=peer))


_textbook = partial(_training, is_textbook=True)

_CUSTOM = "an epoch with a user's layer"

CASES = [
    _case("evaluate-small", "the loss", _evaluate, replace(_TABULAR, steps_per_epoch=1), "numpy"),
    _case("evaluate-large", "the loss", _evaluate, replace(_DEFAULT, steps_per_epoch=50), "torch"),
    _case("train-small", "2,000 epochs", _textbook, _FOUR_ROWS, "jax"),
    _case("train-large", "3 epochs", _textbook, _ONLINE, "jax"),
    _case("custom-small", _CUSTOM, _custom_layer, _TABULAR, "torch"),
    _case("custom-large", _CUSTOM, _custom_layer, _DEFAULT, "torch"),
    _case("float64-small", "3 epochs", _training, replace(_TABULAR, dtype="float64"), "jax"),
    _case("float64-large", "5 epochs", _training, replace(_DEFAULT, dtype="float64"), "jax"),
]
