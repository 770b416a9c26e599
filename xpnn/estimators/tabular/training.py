"""Training an ensemble's members: on a CPU one to a core, and on a GPU all in one network."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from xpnn.backend.arrays import Array
from xpnn.caller import warn
from xpnn.errors import DivergenceError
from xpnn.estimators.tabular.cores import on_cores
from xpnn.estimators.tabular.features import Layout
from xpnn.estimators.tabular.member import Holder, Member
from xpnn.estimators.tabular.objectives import Objective
from xpnn.estimators.tabular.recipes import Recipe
from xpnn.layers.tree import parameters_of
from xpnn.network import Network
from xpnn.optimizers import Muon
from xpnn.schedules import Schedule

_MOST_ROWS_CHECKED = 12_288
_WARM_UP = 0.05


class Lesson(NamedTuple):
    """What every member learns from."""

    features: np.ndarray
    layout: Layout
    targets: np.ndarray
    weights: np.ndarray
    objective: Objective
    start: np.ndarray
    """The best outputs that take no account of the features."""


class Assignment(NamedTuple):
    """One member's part."""

    recipe: Recipe
    seed: int
    is_held_out: np.ndarray
    """For each row."""


class Trained(NamedTuple):
    member: Member
    held_out: np.ndarray
    """The numbers of the rows that it did not learn from."""
    outputs: np.ndarray
    """For those rows."""


@dataclass(frozen=True)
class _Ramp(Schedule):
    """Up in a line to `lr`, and down in a line to zero at `steps`."""

    lr: float
    steps: int

    def __call__(self, step: Any) -> Any:
        rising = (step + 1) / (_WARM_UP * self.steps)
        return self.lr * np.clip(np.minimum(rising, (1 - step / self.steps) / (1 - _WARM_UP)), 0, 1)


class Team(Holder):
    """Members side by side. Its output is `(rows, members, outputs)`."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members

    def forward(self, x: Array) -> Array:
        return np.stack([member(x) for member in self.members], axis=1)


def _weighted(objective: Objective) -> Callable[[Array, Array], Array]:
    """The loss of a team, whose `y` is the target and then each member's weight for the row."""
    return lambda y, outputs: (objective(y[:, :1], outputs) * y[:, 1:]).sum(axis=1)


def _optimizer(recipe: Recipe, steps: int) -> Muon:
    return Muon(
        _Ramp(recipe.lr, steps),
        weight_decay=recipe.decay,
        momentum=recipe.momentum,
        ns_steps=recipe.ns,
        ns_coefficients=recipe.coefficients,
        adamw_lr_scale=recipe.adam,
        adamw_betas=(0.9, 0.95),
        adamw_weight_decay=recipe.adam_decay,
        matrices=["*.weights"],
        decayed=["*.weights", "*.head", "*.learned"],
    )


class _Keeper:
    """Keeps a running mean of one member's weights, and the best such mean on held-out rows."""

    def __init__(self, member: Member, recipe: Recipe) -> None:
        self._parameters, self._recipe = parameters_of([member]), recipe
        self._member, self._temper = member, 1
        self._mean: list[Array] = []
        self._best = self._copy()
        self._least, self._waited = math.inf, 0

    def _copy(self) -> list[Array]:
        return [parameter.value.copy() for parameter in self._parameters]

    def _put(self, arrays: list[Array]) -> None:
        for parameter, array in zip(self._parameters, arrays, strict=True):
            parameter.value[...] = array

    def put_mean(self) -> None:
        """Until `judge`."""
        self._own, kept = self._copy(), self._recipe.memory
        pairs = zip(self._mean or self._own, self._own, strict=True)
        self._mean = [kept * mean + (1 - kept) * own for mean, own in pairs]
        self._put(self._mean)

    def judge(self, losses: np.ndarray) -> None:
        loss = losses.min()
        self._waited += 1
        if loss <= self._least * (1 + self._recipe.tol):
            self._best, self._least, self._waited = self._mean, min(loss, self._least), 0
            self._temper = self._recipe.tempers[losses.argmin()]
        self._put(self._own)

    @property
    def is_done(self) -> bool:
        return self._waited >= self._recipe.patience

    def put_best(self) -> None:
        self._put(self._best)
        self._member.head *= self._temper
        self._member.offset *= self._temper


def _train_team(
    lesson: Lesson, team: Sequence[Assignment], device: str, report: Callable[[float], None]
) -> list[Trained]:
    """Its members have one recipe. `report` is told how many members' worth of work was done."""
    recipe, seed, _ = team[0]
    random = np.random.default_rng(seed)
    members = [Member(lesson.layout, lesson.start, recipe, each.seed) for each in team]
    net = Network([Team(members)], _weighted(lesson.objective), device=device, seed=seed)
    keepers = [_Keeper(member, recipe) for member in members]
    is_held_out = np.column_stack([each.is_held_out for each in team])

    rows = np.flatnonzero(~is_held_out.all(axis=1))
    batches, epochs = recipe.course(len(rows))
    size = math.ceil(len(rows) / batches)
    rows = np.append(rows, random.choice(rows, batches * size - len(rows)))  # no batch is short
    y = np.column_stack([lesson.targets[rows], lesson.weights[rows, None] * ~is_held_out[rows]])

    held = np.flatnonzero(is_held_out.any(axis=1))
    checked = np.sort(random.permutation(held)[:_MOST_ROWS_CHECKED])
    x_checked, y_checked = lesson.features[checked], lesson.targets[checked, None]
    weights = lesson.weights[checked, None] * is_held_out[checked]
    every = max(epochs // recipe.checks, 1)

    def check(*_: Any) -> bool:
        report(len(team) / epochs)
        if (epochs - net.epochs_done) % every:
            return False
        for keeper in keepers:
            keeper.put_mean()
        changes = net.predict(x_checked) - lesson.start
        losses = np.array([(lesson.objective(y_checked, lesson.start + t * changes) * weights).sum(axis=0) for t in recipe.tempers]).T
        for keeper, loss in zip(keepers, losses, strict=True):
            keeper.judge(loss)
        return all(keeper.is_done for keeper in keepers)

    options: Any = {"optimizer": _optimizer(recipe, batches * epochs), "callbacks": [check]}
    net.fit(lesson.features[rows], y.astype(np.float32), epochs, size, verbose=False, **options)
    report(len(team) * (1 - net.epochs_done / epochs))
    for keeper in keepers:
        keeper.put_best()
    outputs = net.predict(lesson.features[held])
    return [
        Trained(member, held[is_own], outputs[is_own, place])
        for place, (member, is_own) in enumerate(zip(members, is_held_out[held].T, strict=True))
    ]


def _survivors(
    lesson: Lesson, device: str, report: Callable[[float], None], team: Sequence[Assignment]
) -> list[Trained]:
    """A team's loss does not say which member diverged, so then each is trained alone."""
    try:
        return _train_team(lesson, team, device, report)
    except DivergenceError:
        alone = [[each] for each in team] if len(team) > 1 else []
        return [found for one in alone for found in _survivors(lesson, device, report, one)]


def teams_for(device: str, assignments: Sequence[Assignment]) -> list[list[Assignment]]:
    if device == "cpu":
        return [[each] for each in assignments]
    return [list(team) for _, team in groupby(assignments, key=lambda each: each.recipe)]


class _Stopped(Exception):
    """Ends a member's training when the fit as a whole has failed, or was interrupted."""


def train(
    lesson: Lesson, assignments: Sequence[Assignment], device: str, report: Callable[[float], None]
) -> list[Trained]:
    """The members that did not diverge."""
    is_over, turn = threading.Event(), threading.Lock()

    def step(share: float) -> None:
        if is_over.is_set():
            raise _Stopped
        with turn:
            report(share)

    work = partial(_survivors, lesson, device, step)
    teams = on_cores(work, teams_for(device, assignments), device, is_over.set)
    trained = [member for team in teams for member in team]
    if not trained:
        raise DivergenceError("training diverged in every member; look for extreme sample weights")
    if lost := len(assignments) - len(trained):
        warn(f"{lost} of the {len(assignments)} members diverged, and are left out")
    return trained
