"""What training carries from one `fit` to the next."""

from __future__ import annotations  # or they would import numpy.random

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, beside, with_arrays_on
from xpnn.layers.base import BaseLayer
from xpnn.layers.tree import parameters_of, reachable
from xpnn.optimizers import Adam, Optimizer, Rule
from xpnn.parameter import Parameter, stored_on
from xpnn.schedules import Schedule, is_same_schedule
from xpnn_kernels.cpu.program import aligned_zeros
from xpnn_kernels.formulas.dropout import scramble


class Stream(IntEnum):
    """The independent random streams that one seed gives."""

    WEIGHTS = 0
    SHUFFLE = 1
    VALIDATION = 2
    NOISE = 3
    HELD_LAYERS = 4
    PREDICTION = 5


@dataclass
class Clock:
    epochs: int = 0
    steps: int = 0
    rule_start: int = 0
    """The step at which the optimizer's state was last empty."""
    schedule_start: int = 0
    batches: int = 0
    """How many of an unfinished epoch are done."""
    loss: Array = 0.0
    """Summed over their rows, as `CompiledCall.loss` gives it."""
    batching: tuple[int | None, int, bool] | None = None
    """That epoch's count of batches, their size, and whether they are shuffled."""


@dataclass
class Run:
    """What a call of `fit` knew beyond the weights and the clock, for another to go on from."""

    task: list[Any]
    curves: dict[str, np.ndarray]
    callbacks: list[tuple[str, Any]]
    """The class and state of each that has any."""
    stopped_short_of: int | None
    """The `until_epoch` of a call that a callback stopped."""
    has_ended: bool


USERS_SCHEDULE = "function"
"""What a file keeps of a schedule that the user wrote. The next such one goes on from it."""


def is_users_schedule(lr: object) -> bool:
    return callable(lr) and type(lr).__module__ != Schedule.__module__


def _words(number: int) -> list[int]:
    """Of 32 bits, the lowest first."""
    return [number] if number < 1 << 32 else [number & 0xFFFFFFFF, *_words(number >> 32)]


def _keys(entropy: list[int], first: int, count: int) -> np.ndarray:
    (base,) = np.random.SeedSequence(entropy).generate_state(1)
    return scramble(scramble(np.arange(first, first + count).astype(np.uint32)) + base)


@dataclass
class TrainingState:
    """Every random draw is a function of the seed and the clock, so no generator is kept."""

    seed: int
    optimizer: Optimizer = field(default_factory=Adam)
    clock: Clock = field(default_factory=Clock)
    slots: dict[Parameter, list[Array]] = field(default_factory=dict)
    """The optimizer's arrays for each parameter."""
    rule: Rule | None = None
    schedule: object = None
    run: Run | None = None
    _predictions = (0, 0)  # a step, and how many noisy batches were predicted since

    def random(self, stream: Stream, count: int = 0) -> np.random.Generator:
        """It is `default_rng([stream, count, seed])`, which takes twice as long to make."""
        words = np.array([stream, *_words(count), *_words(self.seed)], np.uint32)
        return np.random.Generator(np.random.PCG64(words))

    def noise_keys(self, use: int, count: int) -> np.ndarray:
        """Keys for the next `count` steps. `use` tells a step's masks and draws apart."""
        return _keys([Stream.NOISE, use, self.seed], self.clock.steps, count)

    def fill_prediction_keys(self, tables: list[np.ndarray], count: int) -> None:
        """For batches that are not trained on. They never move the training's own noise."""
        step = self.clock.steps
        done = self._predictions[1] if self._predictions[0] == step else 0
        self._predictions = step, done + count
        for use, table in enumerate(tables):
            table[:count, 0, 0] = _keys([Stream.PREDICTION, use, self.seed, step], done, count)

    def restart_spent_schedule(self) -> None:
        """A schedule that has come to rest at zero would make a whole `fit` do nothing."""
        lr, clock = self.optimizer.lr, self.clock
        if isinstance(lr, Schedule) and lr.is_spent(clock.steps - clock.schedule_start):
            clock.schedule_start = clock.steps

    def has_slots_for(self, parameters: Sequence[Parameter]) -> bool:
        return all(
            p in self.slots and all(a.dtype == p.value.dtype for a in self.slots[p])
            for p in parameters
        )

    def follow_optimizer(self, parameters: Sequence[Parameter]) -> None:
        """Start afresh whatever no longer fits the optimizer, or these parameters.

        A frozen one's state is dropped. Adam's bias correction counts the steps of all together,
        so when one is thawed or added, all start again.
        """
        rule, lr = self.optimizer.rule, self.optimizer.lr
        is_supplied = self.schedule == USERS_SCHEDULE and is_users_schedule(lr)
        if not is_supplied and not is_same_schedule(lr, self.schedule):
            self.clock.schedule_start = self.clock.steps
        self.schedule = lr
        if self.rule is None or rule.state != self.rule.state or not self.has_slots_for(parameters):
            self.slots = {
                p: [beside(aligned_zeros(p.shape, p.value.dtype), p.value) for _ in rule.state]
                for p in parameters
            }
            self.clock.rule_start = self.clock.steps
        elif len(self.slots) > len(parameters):
            self.slots = {p: self.slots[p] for p in parameters}
        self.rule = rule


def move(layers: Sequence[BaseLayer], state: TrainingState | None, device: str) -> None:
    """Put the weights, the optimizer's state and the arrays of users' layers on a device.

    Everything is copied before anything is replaced, so a full card changes nothing.
    """
    values = {p: stored_on(p.value, device) for p in parameters_of(layers)}
    kept = {} if state is None else state.slots
    slots = {p: [stored_on(a, device) for a in arrays] for p, arrays in kept.items()}
    own = [
        (la, with_arrays_on(vars(la), device)) for la in reachable(layers) if la.has_own_backward
    ]
    for parameter, array in values.items():
        parameter.move_to(array)
    if state is not None:
        state.slots = slots
    for layer, attributes in own:
        vars(layer).update(attributes)
