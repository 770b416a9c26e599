"""What every contender is given for a workload, and the one measure of what it learned."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from xpnn import datasets
from xpnn.bench.workloads import Workload

SEED = 0

# One pair a dense layer: weights of shape (inputs, outputs), and bias.
Parameters = list[tuple[np.ndarray, np.ndarray]]

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "sigmoid": lambda z: (1 + np.tanh(z / 2)) / 2,
}


@dataclass(frozen=True)
class Problem:
    """A workload with its data and initial parameters.

    `y` holds class numbers for cross-entropy, and rows as wide as the output for MSE.
    """

    workload: Workload
    data_name: str
    x: np.ndarray
    y: np.ndarray
    initial_parameters: Parameters

    def epoch_batches(self) -> Iterator[np.ndarray]:
        """For each epoch, without end, the row numbers as a (steps, batch size) array."""
        rng = np.random.default_rng(SEED)
        order = rng.permutation if self.workload.shuffle else np.arange
        while True:
            yield order(self.workload.rows).reshape(-1, self.workload.batch_size)


def make_problem(workload: Workload, data_folder: Path | None = None) -> Problem:
    """Use real data if the folder has some that fits, else synthetic. Never downloads."""
    rng = np.random.default_rng(SEED)
    parameters = _he_parameters(workload, rng)
    real = _real_data(workload, data_folder) if data_folder else None
    data_name, x, y = real or _synthetic_data(workload, rng)
    if workload.loss == "mse":
        y = y.astype(workload.dtype)
    return Problem(workload, data_name, x.astype(workload.dtype), y, parameters)


def training_loss(problem: Problem, parameters: Parameters) -> float:
    """The mean loss over all rows, in float64, whoever trained the parameters."""
    workload = problem.workload
    output = problem.x.astype(np.float64)
    # A contender that diverged is reported by its loss, not by warnings.
    with np.errstate(all="ignore"):
        for layer, (weights, bias) in enumerate(parameters):
            output = output @ weights + bias
            if workload.is_activated(layer):
                output = _ACTIVATIONS[workload.activation](output)
        if workload.loss == "mse":
            return float(np.mean((output - problem.y) ** 2))
        chosen = output[np.arange(len(output)), problem.y]
        return float(np.mean(np.logaddexp.reduce(output, axis=1) - chosen))


def _he_parameters(workload: Workload, rng: np.random.Generator) -> Parameters:
    return [
        (
            rng.normal(0, np.sqrt(2 / fan_in), (fan_in, fan_out)).astype(workload.dtype),
            np.zeros(fan_out, workload.dtype),
        )
        for fan_in, fan_out in pairwise(workload.widths)
    ]


def _real_data(workload: Workload, folder: Path) -> tuple[str, np.ndarray, np.ndarray] | None:
    ends = workload.widths[0], workload.widths[-1]
    housing_file = folder / datasets.HOUSING_FILE
    fashion_folder = folder / datasets.FASHION_MNIST_FOLDER
    if ends == (8, 1) and housing_file.exists():
        name = "California housing"
        x, y, _, _ = datasets.load_california_housing(housing_file)
        x, y = _standardise(x), _standardise(y[:, None])
    elif ends == (784, 10) and fashion_folder.exists():
        name = "Fashion-MNIST"
        x, y, _, _ = datasets.load_fashion_mnist(fashion_folder)
        if workload.loss == "mse":
            y = np.eye(10)[y]
    else:
        return None
    rows = np.arange(workload.rows) % len(x)
    return name, x[rows], y[rows]


def _synthetic_data(
    workload: Workload, rng: np.random.Generator
) -> tuple[str, np.ndarray, np.ndarray]:
    """Targets come from a random linear map, so a network has something to learn."""
    inputs, outputs = workload.widths[0], workload.widths[-1]
    x = rng.random((workload.rows, inputs), np.float32) - 0.5
    scores = x @ rng.standard_normal((inputs, outputs), np.float32) * np.sqrt(12 / inputs)
    y = np.tanh(scores) if workload.loss == "mse" else scores.argmax(axis=1)
    return "synthetic data", x, y


def _standardise(columns: np.ndarray) -> np.ndarray:
    return (columns - columns.mean(axis=0)) / columns.std(axis=0)
