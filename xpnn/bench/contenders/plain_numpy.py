"""Backpropagation by hand in NumPy, in place, over flat parameter and gradient buffers.

Products use `np.dot`, which is three times as fast as `@` on a batch of one.
"""

import math

import numpy as np

from xpnn.bench.contenders.blas_threads import thread_variants
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Parameters, Problem
from xpnn.bench.workloads import ADAM_BETAS, ADAM_EPSILON


class NumpyTrainer(Trainer):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        workload = self.workload = problem.workload
        self.flat_parameters = np.concatenate(
            [array.ravel() for pair in problem.initial_parameters for array in pair]
        )
        self.flat_gradients = np.zeros_like(self.flat_parameters)
        self.layers = _views(self.flat_parameters, like=problem.initial_parameters)
        self.gradients = _views(self.flat_gradients, like=problem.initial_parameters)
        self.moments = np.zeros_like(self.flat_parameters), np.zeros_like(self.flat_parameters)
        self.steps_taken = 0

        shapes = [(workload.batch_size, width) for width in workload.widths]
        self.values = [np.empty(shape, workload.dtype) for shape in shapes]
        self.errors = [np.empty(shape, workload.dtype) for shape in shapes[1:]]
        self.is_activated = [workload.is_activated(layer) for layer in range(len(self.layers))]
        self.activate, self.scale_by_slope = _ACTIVATIONS[workload.activation]
        self.ones = np.ones(workload.batch_size, workload.dtype)
        self.batch_rows = np.arange(workload.batch_size)
        self.epoch_batches = problem.epoch_batches()

        # Constant factors ride on the output's error, the smallest array they could go on.
        self.error_scale = 1 / workload.batch_size
        if workload.loss == "mse":
            self.error_scale *= 2 / workload.widths[-1]
        if workload.optimizer == "sgd":
            self.error_scale *= workload.learning_rate

    def train(self, epochs: int) -> None:
        update = self._adam_update if self.workload.optimizer == "adam" else self._sgd_update
        for _ in range(epochs):
            batches = next(self.epoch_batches)
            for rows, targets in zip(batches, self.problem.y[batches], strict=True):
                # The default mode, "raise", would gather into a temporary and copy it.
                self.problem.x.take(rows, axis=0, out=self.values[0], mode="clip")
                self._forward()
                self._output_error(targets)
                self._backward()
                update()

    def parameters(self) -> Parameters:
        return self.layers

    def _forward(self) -> None:
        for layer, (weights, bias) in enumerate(self.layers):
            output = np.dot(self.values[layer], weights, out=self.values[layer + 1])
            output += bias
            if self.is_activated[layer]:
                self.activate(output)

    def _output_error(self, targets: np.ndarray) -> None:
        output, error = self.values[-1], self.errors[-1]
        if self.workload.loss == "mse":
            np.subtract(output, targets, out=error)
        else:
            np.subtract(output, output.max(axis=1, keepdims=True), out=error)
            np.exp(error, out=error)
            error /= error.sum(axis=1, keepdims=True)
            error[self.batch_rows, targets] -= 1
        error *= self.error_scale

    def _backward(self) -> None:
        for layer in reversed(range(len(self.layers))):
            error = self.errors[layer]
            if self.is_activated[layer]:
                self.scale_by_slope(error, self.values[layer + 1])
            weight_gradient, bias_gradient = self.gradients[layer]
            np.dot(self.values[layer].T, error, out=weight_gradient)
            np.dot(self.ones, error, out=bias_gradient)
            if layer > 0:
                np.dot(error, self.layers[layer][0].T, out=self.errors[layer - 1])

    def _sgd_update(self) -> None:
        self.flat_parameters -= self.flat_gradients

    def _adam_update(self) -> None:
        """Keeps each moment divided by its (1 - beta), which saves two passes."""
        beta1, beta2 = ADAM_BETAS
        self.steps_taken += 1
        mean_scale = (1 - beta1) / (1 - beta1**self.steps_taken)
        root_scale = math.sqrt((1 - beta2) / (1 - beta2**self.steps_taken))
        step_size = self.workload.learning_rate * mean_scale / root_scale
        mean, mean_square = self.moments
        mean *= beta1
        mean += self.flat_gradients
        scratch = np.square(self.flat_gradients, out=self.flat_gradients)
        mean_square *= beta2
        mean_square += scratch
        np.sqrt(mean_square, out=scratch)
        scratch += ADAM_EPSILON / root_scale
        np.divide(mean, scratch, out=scratch)
        scratch *= step_size
        self.flat_parameters -= scratch


def _views(flat: np.ndarray, like: Parameters) -> Parameters:
    ends = np.cumsum([array.size for pair in like for array in pair])
    pieces = iter(np.split(flat, ends))
    return [(next(pieces).reshape(weights.shape), next(pieces)) for weights, _ in like]


def _relu(values: np.ndarray) -> None:
    np.maximum(values, 0, out=values)


def _tanh(values: np.ndarray) -> None:
    np.tanh(values, out=values)


def _sigmoid(values: np.ndarray) -> None:
    np.negative(values, out=values)
    np.exp(values, out=values)
    values += 1
    np.reciprocal(values, out=values)


# These overwrite the activation's output, which the backward pass has finished with.
def _scale_by_relu_slope(error: np.ndarray, output: np.ndarray) -> None:
    error *= np.greater(output, 0, out=output)


def _scale_by_tanh_slope(error: np.ndarray, output: np.ndarray) -> None:
    output *= output
    error *= np.subtract(1, output, out=output)


def _scale_by_sigmoid_slope(error: np.ndarray, output: np.ndarray) -> None:
    error *= output
    error *= np.subtract(1, output, out=output)


_ACTIVATIONS = {
    "relu": (_relu, _scale_by_relu_slope),
    "tanh": (_tanh, _scale_by_tanh_slope),
    "sigmoid": (_sigmoid, _scale_by_sigmoid_slope),
}


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    return thread_variants(NumpyTrainer, problem)
