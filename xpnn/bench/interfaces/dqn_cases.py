"""A whole loop of deep Q-learning on a cart-pole, with the networks in xpnn or in JAX."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import xpnn
from xpnn.bench.interfaces import tuned
from xpnn.bench.interfaces.case import Case, Job, Rival
from xpnn.bench.interfaces.traced_cases import dense_layers
from xpnn.bench.interfaces.traced_models import Function
from xpnn.bench.problem import SEED, Parameters

WIDTHS, BATCH, RATE, DISCOUNT = (4, 64, 64, 2), 64, 1e-3, 0.99
STEPS, MEMORY, COPY_EVERY, EXPLORATION = 1000, 10_000, 100, 0.1


class Agent(NamedTuple):
    values: Function
    """Of each action, as NumPy, for one row."""
    learn: Function
    """From the states of a batch, and a dict of what followed them."""
    copy: Function
    """The weights, to the target network."""


def _pushed(state: np.ndarray, action: int) -> np.ndarray:
    """Barto, Sutton and Anderson's cart-pole, 0.02 seconds later."""
    _, speed, angle, spin = state.tolist()
    sin, cos = math.sin(angle), math.cos(angle)
    push = ((10 if action else -10) + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * push) / (2 / 3 - cos**2 / 22)
    return state + 0.02 * np.array([speed, push - turn * cos / 22, spin, turn], np.float32)


class Loop:
    """All but the networks, so that both sides do the same and draw the same random numbers."""

    def __init__(self, agent: Agent) -> None:
        self.agent, self.random, self.steps = agent, np.random.default_rng(SEED), 0
        self.states, self.successors = np.zeros((2, MEMORY, 4), np.float32)
        self.actions, self.discounts = np.zeros(MEMORY, np.int32), np.zeros(MEMORY, np.float32)
        self.state = self._start()

    def _start(self) -> np.ndarray:
        return self.random.uniform(-0.05, 0.05, 4).astype(np.float32)

    def run(self, steps: int = STEPS) -> None:
        for _ in range(steps):
            self._act()
            rows = self.random.integers(min(self.steps, MEMORY), size=BATCH)
            outcome = {
                "action": self.actions[rows],
                "successor": self.successors[rows],
                "discount": self.discounts[rows],
            }
            self.agent.learn(self.states[rows], outcome)
            if self.steps % COPY_EVERY == 0:
                self.agent.copy()

    def _act(self) -> None:
        explores = self.random.random() < EXPLORATION
        action = self.random.integers(2) if explores else self._values(self.state).argmax()
        successor, row = _pushed(self.state, int(action)), self.steps % MEMORY
        has_fallen = abs(successor[0]) > 2.4 or abs(successor[2]) > 0.21
        self.states[row], self.actions[row], self.successors[row] = self.state, action, successor
        self.discounts[row] = 0 if has_fallen else DISCOUNT
        self.state, self.steps = self._start() if has_fallen else successor, self.steps + 1

    def _values(self, state: np.ndarray) -> np.ndarray:
        return self.agent.values(state[None])

    def upright_value(self) -> float:
        return float(self._values(np.zeros(4, np.float32)).max())


def _error(xp: Any, outcome: Any, values: Any, next_values: Any) -> Any:
    """Each step is worth 1."""
    taken = xp.take_along_axis(values, outcome["action"][:, None], axis=1)[:, 0]
    return (taken - 1 - outcome["discount"] * next_values.max(axis=1)) ** 2


def _first_weights() -> Parameters:
    random = np.random.default_rng(SEED)
    return [
        (random.standard_normal((a, b), np.float32) / math.sqrt(a), np.zeros(b, np.float32))
        for a, b in pairwise(WIDTHS)
    ]


def in_xpnn() -> Agent:
    def network(dense: list[Any]) -> xpnn.Network:
        stack = [one for layer in dense for one in (layer, xpnn.ActivationLayer("relu"))]
        return xpnn.Network(stack[:-1], device="cpu", seed=SEED)

    def copy() -> None:
        for ours, theirs in zip(learning, held, strict=True):
            theirs.weights, theirs.bias = ours.weights, ours.bias

    learning, held = dense_layers(_first_weights()), dense_layers(_first_weights())
    net, target, optimizer = network(learning), network(held), xpnn.Adam(RATE)
    net.set_loss(lambda outcome, values: _error(np, outcome, values, target(outcome["successor"])))
    return Agent(net.predict, lambda states, outcome: net.step(states, outcome, optimizer), copy)


def in_jax() -> Agent:
    """Nothing waits for an update but the next action."""
    import jax
    import optax

    def forward(parameters: Any, x: Any) -> Any:
        for weights, bias in parameters[:-1]:
            x = jax.nn.relu(x @ weights + bias)
        return x @ parameters[-1][0] + parameters[-1][1]

    def loss(parameters: Any, target: Any, states: Any, outcome: Any) -> Any:
        values = forward(parameters, states), forward(target, outcome["successor"])
        return _error(jax.numpy, outcome, *values).mean()

    def updated(state: Any, *batch: Any) -> Any:
        parameters, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(parameters, *batch), moments)
        return optax.apply_updates(parameters, updates), moments

    optimizer, first = optax.adam(RATE), jax.device_put(_first_weights())
    values, update = jax.jit(forward), jax.jit(updated, donate_argnums=0)
    copied = jax.jit(lambda parameters: jax.tree.map(jax.numpy.copy, parameters))
    state, target = (first, optimizer.init(first)), copied(first)

    def learn(states: Any, outcome: Any) -> None:
        nonlocal state
        state = update(state, target, states, outcome)

    def copy() -> None:
        nonlocal target
        target = copied(state[0])

    return Agent(lambda row: np.asarray(values(state[0], row)), learn, copy)


def _learning(is_peer: bool, folder: Path | None) -> Job:
    loop = Loop(in_jax() if is_peer else in_xpnn())
    return Job(loop.run, loop.upright_value)


# XLA reads these once a process. Small calls can gain by not going to another thread.
_RIVALS = tuple(
    Rival(
        jax.name + suffix, "jax", {}, {**jax.environment, "JAX_CPU_ENABLE_ASYNC_DISPATCH": switch}
    )
    for jax in tuned.rivals(*tuned.JAX)
    for suffix, switch in (("", "true"), ("-sync", "false"))
)

CASES = [
    Case("traced-dqn", f"{STEPS:,} steps of DQN, 4-64-64-2, batch {BATCH}", _RIVALS, _learning)
]
