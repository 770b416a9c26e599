"""JAX and Optax, with the whole epoch under `jit` and `lax.scan`."""

from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.problem import Parameters, Problem


class JaxTrainer(Trainer):
    def __init__(self, problem: Problem, device: str, permute_first: bool, unroll: int) -> None:
        super().__init__(problem)
        workload = problem.workload
        self.optimizer = getattr(optax, workload.optimizer)(workload.learning_rate)
        parameters = jax.tree.map(jax.numpy.array, problem.initial_parameters)
        kind, _, index = device.partition(":")
        self.state, self.x, self.y = jax.device_put(
            ((parameters, self.optimizer.init(parameters)), problem.x, problem.y),
            jax.devices(kind)[int(index or 0)],
        )
        # NumPy shuffles faster than `jax.random.permutation`, which sorts.
        self.epoch_batches = problem.epoch_batches()
        epoch = partial(self._epoch, permute_first=permute_first, unroll=unroll)
        self.run_epoch = jax.jit(epoch, donate_argnums=0)

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            self.state = self.run_epoch(self.state, self.x, self.y, next(self.epoch_batches))
        jax.block_until_ready(self.state)

    def parameters(self) -> Parameters:
        parameters, _ = self.state
        return jax.tree.map(np.array, parameters)

    def _epoch(
        self,
        state: Any,
        x: jax.Array,
        y: jax.Array,
        batches: jax.Array,
        permute_first: bool,
        unroll: int,
    ) -> Any:
        def step(state: Any, item: Any) -> tuple[Any, None]:
            parameters, optimizer_state = state
            batch = item if permute_first else (x[item], y[item])
            gradients = jax.grad(self._loss)(parameters, *batch)
            updates, optimizer_state = self.optimizer.update(gradients, optimizer_state)
            return (optax.apply_updates(parameters, updates), optimizer_state), None

        items = (x[batches], y[batches]) if permute_first else batches
        return jax.lax.scan(step, state, items, unroll=unroll)[0]

    def _loss(self, parameters: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        workload = self.problem.workload
        for layer, (weights, bias) in enumerate(parameters):
            x = x @ weights + bias
            if workload.is_activated(layer):
                x = getattr(jax.nn, workload.activation)(x)
        if workload.loss == "mse":
            return optax.squared_error(x, y).mean()
        return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    jax.config.update("jax_enable_x64", problem.workload.dtype == "float64")
    if device != "cpu":  # where its own default is TF32
        precision = "highest" if problem.workload.precision == "full" else "tensorfloat32"
        jax.config.update("jax_default_matmul_precision", precision)
    return {
        "gather in the scan": JaxTrainer(problem, device, permute_first=False, unroll=1),
        "gather, unroll 2": JaxTrainer(problem, device, permute_first=False, unroll=2),
        "permute first": JaxTrainer(problem, device, permute_first=True, unroll=1),
    }
