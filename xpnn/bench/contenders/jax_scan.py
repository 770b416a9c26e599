"""JAX and Optax, with the whole epoch under `jit` and `lax.scan`, or each step under `jit`."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from xpnn.bench import layers
from xpnn.bench.contenders.jax_layers import Style, function_of
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Parameters, Problem
from xpnn.bench.workloads import MOMENTUM, RMSPROP_DECAY, WEIGHT_DECAY

_OPTIMIZERS = {
    "adam": optax.adam,
    "sgd": optax.sgd,
    "momentum": partial(optax.sgd, momentum=MOMENTUM),
    "adamw": partial(optax.adamw, weight_decay=WEIGHT_DECAY),
    "rmsprop": partial(optax.rmsprop, decay=RMSPROP_DECAY, eps_in_sqrt=False),
}


class JaxTrainer(Trainer):
    """`unroll` is the scan's, or None for a loop in Python, where XLA's convolutions are faster."""

    def __init__(
        self,
        problem: Problem,
        device: str,
        style: Style,
        unroll: int | None,
        permute_first: bool = False,
    ) -> None:
        super().__init__(problem)
        workload = problem.workload
        self.unroll, self.permute_first = unroll, permute_first
        self.optimizer = _OPTIMIZERS[workload.optimizer](workload.learning_rate)
        self.forward = layers.chain(workload.architecture.layers, partial(function_of, style))
        parameters = [
            jax.numpy.array(_reordered(array, 2, 3, 1, 0))
            for own in problem.initial_parameters
            for array in own
        ]
        x = _reordered(problem.x, 0, 2, 3, 1)
        kind, _, index = device.partition(":")
        self.state, self.x, self.y = jax.device_put(
            ((parameters, self.optimizer.init(parameters)), x, problem.y),
            jax.devices(kind)[int(index or 0)],
        )
        # NumPy shuffles faster than `jax.random.permutation`, which sorts.
        self.epoch_batches = problem.epoch_batches()
        self.run = jax.jit(self._epoch if unroll else self._gathered_step, donate_argnums=0)

    def compile(self) -> None:
        batches = next(self.problem.epoch_batches())
        self.run.lower(self.state, self.x, self.y, batches if self.unroll else batches[0]).compile()

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            batches = next(self.epoch_batches)
            for rows in [batches] if self.unroll else batches:
                self.state = self.run(self.state, self.x, self.y, rows)
        jax.block_until_ready(self.state)

    def parameters(self) -> Parameters:
        parameters, _ = self.state
        return self.problem.grouped(_reordered(np.array(one), 3, 2, 0, 1) for one in parameters)

    def _epoch(self, state: Any, x: jax.Array, y: jax.Array, batches: jax.Array) -> Any:
        def step(state: Any, item: Any) -> tuple[Any, None]:
            batch = item if self.permute_first else (x[item], y[item])
            return self._step(state, *batch), None

        items = (x[batches], y[batches]) if self.permute_first else batches
        return jax.lax.scan(step, state, items, unroll=self.unroll)[0]

    def _gathered_step(self, state: Any, x: jax.Array, y: jax.Array, rows: jax.Array) -> Any:
        return self._step(state, x[rows], y[rows])

    def _step(self, state: Any, x: jax.Array, y: jax.Array) -> Any:
        parameters, optimizer_state = state
        gradients = jax.grad(self.loss)(parameters, x, y)
        updates, optimizer_state = self.optimizer.update(gradients, optimizer_state, parameters)
        return optax.apply_updates(parameters, updates), optimizer_state

    def loss(self, parameters: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        output = self.forward(parameters, x)
        if self.problem.workload.loss == "mse":
            return optax.squared_error(output, y).mean()
        return optax.softmax_cross_entropy_with_integer_labels(output, y).mean()


def _reordered(array: np.ndarray, *axes: int) -> np.ndarray:
    """Only images and kernels have four axes."""
    return array.transpose(axes) if array.ndim == 4 else array


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    workload = problem.workload
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    if device != "cpu":  # where its own default is TF32
        precision = "highest" if workload.precision == "full" else "tensorfloat32"
        jax.config.update("jax_default_matmul_precision", precision)
    style = Style(bfloat16=workload.precision == "bfloat16")
    make = partial(JaxTrainer, problem, device)
    found: dict[str, Trainer] = {"gather in the scan": make(style, unroll=1)}
    if workload.is_dense:
        found["gather, unroll 2"] = make(style, unroll=2)
        found["permute first"] = make(style, unroll=1, permute_first=True)
    if not (workload.is_dense and workload.is_small):
        found["no scan"] = make(style, None)
    if workload.has(layers.MaxPool):
        found["no scan, reduce_window"] = make(replace(style, pools_by_reshape=False), None)
    if workload.has(layers.Attention) and workload.dtype == "float32":  # its softmax always is
        found["no scan, library attention"] = make(replace(style, library_attention=True), None)
    if workload.has(layers.Lstm):
        found["no scan, cell unrolled 4"] = make(replace(style, lstm_unroll=4), None)
    return found
