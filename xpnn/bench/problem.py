"""What every contender is given for a workload, and the one measure of what it learned."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from scipy.special import logsumexp

from xpnn import datasets
from xpnn.bench import layers, reference
from xpnn.bench.networks import CHARACTERS, CLASSES, FASHION_IMAGE
from xpnn.bench.workloads import HALF_ZEROS, NO_ZEROS, Workload

SEED = 0
SHAKESPEARE_FILE = "tinyshakespeare.txt"

# A tuple for each layer that has parameters. A dense layer's is (inputs, outputs) weights and bias.
Parameters = list[tuple[np.ndarray, ...]]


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

    def grouped(self, arrays: Iterable[np.ndarray]) -> Parameters:
        """All parameters in a row, as a tuple a layer."""
        remaining = iter(arrays)
        return [tuple(islice(remaining, len(own))) for own in self.initial_parameters]

    def epoch_batches(self) -> Iterator[np.ndarray]:
        """For each epoch, without end, the row numbers as a (steps, batch size) array."""
        rng = np.random.default_rng(SEED)
        order = rng.permutation if self.workload.shuffle else np.arange
        while True:
            yield order(self.workload.rows).reshape(-1, self.workload.batch_size)


def make_problem(workload: Workload, data_folder: Path | None = None) -> Problem:
    """Use real data if the folder has some that fits, else synthetic. Never downloads."""
    rng = np.random.default_rng(SEED)
    parameters = [
        tuple(array.astype(workload.dtype) for array in _initial_arrays(layer, rng))
        for layer in layers.owners(workload.architecture.layers)
    ]
    real = _real_data(workload, data_folder) if data_folder else None
    data_name, x, y = real or _synthetic_data(workload, rng)
    if workload.loss == "mse":
        y = y.astype(workload.dtype)
    x = x.astype(np.int64) if workload.has(layers.Embedding) else _as_asked(x, workload)
    return Problem(workload, data_name, x, y, parameters)


def _as_asked(x: np.ndarray, workload: Workload) -> np.ndarray:
    if workload.inputs == NO_ZEROS:  # by one mean and spread, as some pixels hardly vary
        x = (x - x.mean()) / x.std()
    elif workload.inputs == HALF_ZEROS:
        x = np.maximum(x - np.median(x), 0)
    return x.astype(workload.dtype)


def training_loss(problem: Problem, parameters: Parameters) -> float:
    """The mean loss over all rows, in float64, whoever trained the parameters."""
    workload = problem.workload
    forward = layers.chain(workload.architecture.layers, reference.function_of)
    arrays = [array.astype(np.float64) for own in parameters for array in own]
    # Batch norm needs batches, and a convolution's patches would not fit in memory at once.
    pieces = 1 if workload.network is None else len(problem.x) // workload.batch_size
    # A contender that diverged is reported by its loss, not by warnings.
    with np.errstate(all="ignore"):
        output = np.concatenate([forward(arrays, x) for x in np.split(problem.x, pieces)])
        if workload.loss == "mse":
            return float(np.mean((output - problem.y) ** 2))
        chosen = np.take_along_axis(output, problem.y[..., None], axis=-1)[..., 0]
        return float(np.mean(logsumexp(output, axis=-1) - chosen))


def _initial_arrays(layer: layers.Layer, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if isinstance(layer, layers.Norm):
        yield from (np.ones(layer.size), np.zeros(layer.size))
        return
    if isinstance(layer, layers.Scale):
        yield np.ones(layer.size)
        return
    gain = 2 if isinstance(layer, layers.Dense | layers.Conv) else 0.5
    for shape in layer.parameter_shapes:
        fan_in = shape[0] if len(shape) == 2 else math.prod(shape[1:])
        spread = 1 if isinstance(layer, layers.Table) else np.sqrt(gain / fan_in)
        yield rng.normal(0, spread, shape) if len(shape) > 1 else np.zeros(shape)


def _real_data(workload: Workload, folder: Path) -> tuple[str, np.ndarray, np.ndarray] | None:
    sample, outputs = workload.architecture.sample_shape, workload.outputs
    text_file = folder / SHAKESPEARE_FILE
    housing_file = folder / datasets.HOUSING_FILE
    fashion_folder = folder / datasets.FASHION_MNIST_FOLDER
    if workload.has(layers.Embedding):
        if not text_file.exists():
            return None
        name = "Shakespeare"
        x, y = _next_characters(text_file, *sample)
    elif (sample, outputs) == ((8,), 1) and housing_file.exists():
        name = "California housing"
        x, y, _, _ = datasets.load_california_housing(housing_file)
        x, y = _standardise(x), _standardise(y[:, None])
    elif sample in ((784,), FASHION_IMAGE) and outputs == CLASSES and fashion_folder.exists():
        name = "Fashion-MNIST"
        x, y, _, _ = datasets.load_fashion_mnist(fashion_folder)
        if workload.loss == "mse":
            y = np.eye(10)[y]
    else:
        return None
    rows = np.arange(workload.rows) % len(x)
    return name, x[rows].reshape(-1, *sample), y[rows]


def _next_characters(path: Path, length: int) -> tuple[np.ndarray, np.ndarray]:
    alphabet, text = np.unique(np.frombuffer(path.read_bytes(), np.uint8), return_inverse=True)
    if len(alphabet) > CHARACTERS or len(text) <= length:
        raise ValueError(f"{path} is not a long text of at most {CHARACTERS} different characters")
    end = (len(text) - 1) // length * length
    return text[:end].reshape(-1, length), text[1 : end + 1].reshape(-1, length)


def _synthetic_data(
    workload: Workload, rng: np.random.Generator
) -> tuple[str, np.ndarray, np.ndarray]:
    """Targets come from a random map, so a network has something to learn."""
    sample, outputs = workload.architecture.sample_shape, workload.outputs
    if workload.has(layers.Embedding):
        tokens = rng.integers(outputs, size=(workload.rows, *sample))
        return "synthetic data", tokens, rng.permutation(outputs)[tokens]
    inputs = math.prod(sample)
    x = rng.random((workload.rows, inputs), np.float32) - 0.5
    scores = x @ rng.standard_normal((inputs, outputs), np.float32) * np.sqrt(12 / inputs)
    y = np.tanh(scores) if workload.loss == "mse" else scores.argmax(axis=1)
    return "synthetic data", x.reshape(-1, *sample), y


def _standardise(columns: np.ndarray) -> np.ndarray:
    return (columns - columns.mean(axis=0)) / columns.std(axis=0)
