"""JAX's side of the cases that train on sequences: a jitted step, with time under `lax.scan`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax import Array
from jax import numpy as jnp

import xpnn
from xpnn.bench.contenders.jax_layers import Style, lstm_cell
from xpnn.layers.recurrent import REVERSE


def _gru_cell(driven: Array, recurrent: Array, hidden: Array) -> Array:
    own, last = jnp.split(driven, 3, axis=1), jnp.split(recurrent, 3, axis=1)
    reset, keep = jax.nn.sigmoid(own[0] + last[0]), jax.nn.sigmoid(own[1] + last[1])
    new = jnp.tanh(own[2] + reset * last[2])
    return new + keep * (hidden - new)


def _last_hidden(is_lstm: bool, x: Array, used: Any, own: dict[str, Array], way: str) -> Array:
    """`way` is the prefix of one direction's parameters. `used` is None without padding."""

    def step(state: Any, item: Any) -> tuple[Any, None]:
        (driven, is_used), recurrent = item, state[0] @ own[f"{way}hidden_weights"]
        if is_lstm:
            new: Any = lstm_cell(driven + recurrent, state[1])
        else:
            new = (_gru_cell(driven, recurrent + own[f"{way}hidden_bias"], state[0]),)
        return new if used is None else jax.tree.map(partial(jnp.where, is_used), new, state), None

    driven = Style().dense(x, own[f"{way}input_weights"], own[f"{way}bias"])
    start = (jnp.zeros((x.shape[1], len(own[f"{way}hidden_weights"])), x.dtype),) * (1 + is_lstm)
    return jax.lax.scan(step, start, (driven, used), reverse=way == REVERSE)[0][0]


def trainer(
    layers: Sequence[Any], batches: Sequence[tuple[np.ndarray, np.ndarray]], rate: float
) -> Callable[[], float]:
    """Each length is compiled by the first epoch, which is not timed."""
    padding, optimizer = layers[0].padding, optax.adam(rate)
    last_hidden = partial(_last_hidden, isinstance(layers[1], xpnn.LSTM))
    ways = ("", REVERSE) if layers[1].bidirectional else ("",)

    def loss(parameters: Any, tokens: Array, y: Array) -> Array:
        table, cells, head = parameters
        x = table["weights"][tokens]
        used = None if padding is None else (tokens != padding)[..., None]
        hidden = jnp.concatenate([last_hidden(x, used, cells, way) for way in ways], axis=1)
        scores = hidden @ head["weights"] + head["bias"]
        return optax.softmax_cross_entropy_with_integer_labels(scores, y).mean()

    @partial(jax.jit, donate_argnums=0)
    def step(state: Any, tokens: Array, y: Array) -> tuple[Any, Array]:
        parameters, moments = state
        value, gradients = jax.value_and_grad(loss)(parameters, tokens, y)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(parameters, updates), moments), value

    first = [
        {name: jnp.array(one.value) for name, one in layer.named_parameters().items()}
        for layer in layers
    ]
    state, data = (first, optimizer.init(first)), jax.device_put([(x.T, y) for x, y in batches])

    def epoch() -> float:
        nonlocal state
        losses = []
        for batch in data:
            state, value = step(state, *batch)
            losses.append(value)
        return float(np.mean(jax.device_get(losses)))

    return epoch
