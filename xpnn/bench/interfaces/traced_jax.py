"""The traced models in JAX, trained as the main benchmark's contender trains."""

from functools import partial
from typing import Any

import jax
from jax import numpy as jnp

from xpnn.bench.contenders.jax_layers import Style
from xpnn.bench.contenders.jax_scan import JaxTrainer
from xpnn.bench.contenders.trainer import Trainer
from xpnn.bench.interfaces.traced_derivatives import ways
from xpnn.bench.interfaces.traced_models import Function, Library
from xpnn.bench.problem import SEED, Problem

_LOOPS: dict[str, dict[str, Any]] = {
    "gather in the scan": {"unroll": 1},
    "gather, unroll 2": {"unroll": 2},
    "permute first": {"unroll": 1, "permute_first": True},
    "no scan": {"unroll": None},
}


class _ModelTrainer(JaxTrainer):
    def __init__(self, problem: Problem, device: str, way: Function, **loop: Any) -> None:
        super().__init__(problem, device, Style(), **loop)
        self.model: Any = problem.workload
        self.derivatives = partial(way, jax, jnp.eye(2))

    def _step(self, state: Any, x: jax.Array, y: jax.Array) -> Any:
        _, (adam, _) = state
        self.key = jax.random.fold_in(jax.random.key(SEED), adam.count)
        return super()._step(state, x, y)

    def loss(self, parameters: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        def noise_like(like: jax.Array) -> jax.Array:
            return jax.random.normal(self.key, like.shape)

        library = Library(jnp, jax.nn.relu, jax.nn.softplus, noise_like, self.derivatives)
        return self.model.mean_loss(library, Style().dense, parameters, x, y)


def variants(problem: Problem, device: str) -> dict[str, Trainer]:
    return {
        f"{loop_name}, {way_name}": _ModelTrainer(problem, device, way, **loop)
        for loop_name, loop in _LOOPS.items()
        for way_name, way in ways(problem.workload.name).items()
    }
