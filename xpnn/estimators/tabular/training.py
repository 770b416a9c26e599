"""Training an ensemble's members: on a CPU one to a core, and on a GPU all in one network."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpnn.backend.arrays import Array
from xpnn.backend.devices import working_on
from xpnn.caller import warn
from xpnn.errors import DivergenceError
from xpnn.estimators.tabular import cores
from xpnn.estimators.tabular.cuts import NO_CUTS, Cuts
from xpnn.estimators.tabular.features import Layout
from xpnn.estimators.tabular.member import Member
from xpnn.estimators.tabular.objectives import Objective
from xpnn.estimators.tabular.recipes import Plan, Recipe
from xpnn.estimators.tabular.stopping import CHECKS, NO_SLACK, TEMPERS, Keeper, Slack
from xpnn.layers.base import BaseLayer
from xpnn.network import Network
from xpnn.optimizers import Muon
from xpnn.schedules import Schedule

_MOST_ROWS_CHECKED = 6144
_WARM_UP = 0.05


class TrainingSet(NamedTuple):
    """What every member learns from."""

    features: np.ndarray
    layout: Layout
    targets: np.ndarray
    weights: np.ndarray
    objective: Objective
    start: np.ndarray
    """The best outputs that take no account of the features."""
    plan: Plan
    slack: Slack = NO_SLACK


class Job(NamedTuple):
    """What one member is to be trained by, and which rows it holds out."""

    recipe: Recipe
    seed: int
    is_held_out: np.ndarray
    """For each row."""
    cuts: Cuts = NO_CUTS


class Trained(NamedTuple):
    member: Member
    recipe: Recipe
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


class Team(BaseLayer):
    """Members side by side. Its output is `(rows, members, outputs)`."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members

    def forward(self, x: Array) -> Array:
        return np.stack([member(x) for member in self.members], axis=1)


def _weighted(objective: Objective) -> Callable[[Array, Array], Array]:
    """The loss of a team, whose `y` is the target and then each member's weight for the row."""
    return lambda y, outputs: (objective(y[:, :1], outputs) * y[:, 1:]).sum(axis=1)


def _optimizer(steps: int) -> Muon:
    """Three steep Newton-Schulz steps serve as well here as the usual five."""
    return Muon(
        _Ramp(0.06, steps),
        weight_decay=0.06,
        momentum=0.93,
        ns_steps=3,
        ns_coefficients=(3.9, -6.3, 2.9),
        adamw_lr_scale=1 / 6,
        adamw_betas=(0.9, 0.95),
        adamw_weight_decay=0.2,
        matrices=["*.weights"],
        decayed=["*.weights", "*.head", "*.learned"],
    )


def _checker(
    net: Network, data: TrainingSet, is_held_out: np.ndarray, random: np.random.Generator
) -> Callable[[], np.ndarray]:
    """Gives each member's held-out loss at each of `TEMPERS`."""
    rows = random.permutation(np.flatnonzero(is_held_out.any(axis=1)))[:_MOST_ROWS_CHECKED]
    x, y = data.features[rows], data.targets[rows, None].astype(np.float32)
    weights, start = data.weights[rows, None] * is_held_out[rows], np.float32(data.start)

    def losses() -> np.ndarray:
        changes = np.asfortranarray(cores.predict(net, x)) - start  # NumPy is slow along short rows
        with np.errstate(all="ignore"):
            each = (data.objective(y, start + temper * changes) for temper in TEMPERS)
            return np.column_stack([(one * weights).sum(axis=0) for one in each])

    return losses


def _train_team(
    data: TrainingSet, team: Sequence[Job], device: str, report: Callable[[float], None]
) -> list[Trained]:
    """`report` is told how many members' worth of work was done."""
    random, plan = np.random.default_rng(team[0].seed), data.plan
    is_held_out = np.column_stack([each.is_held_out for each in team])
    rows = np.flatnonzero(~is_held_out.all(axis=1))
    scale = len(rows), len(data.start)
    members = [
        Member(data.layout, data.start, recipe, cuts, plan.widths(recipe, *scale), seed)
        for recipe, seed, _, cuts in team
    ]
    net = Network([Team(members)], _weighted(data.objective), device=device, seed=team[0].seed)

    batches, epochs = plan.batching(len(rows))
    size = math.ceil(len(rows) / batches)
    rows = np.append(rows, random.choice(rows, batches * size - len(rows)))  # no batch is short
    y = np.column_stack([data.targets[rows], data.weights[rows, None] * ~is_held_out[rows]])

    every = max(epochs // CHECKS, 1)
    keepers = [Keeper(member, epochs // every, data.slack) for member in members]
    losses = _checker(net, data, is_held_out, random)

    def check(*_: Any) -> bool:
        report(len(team) / epochs)
        if (epochs - net.epochs_done) % every:
            return False
        for keeper in keepers:
            keeper.put_mean(is_last=net.epochs_done == epochs)
        for keeper, own in zip(keepers, losses(), strict=True):
            keeper.judge(own)
        return all(keeper.is_done for keeper in keepers)

    options: Any = {"optimizer": _optimizer(batches * epochs), "callbacks": [check]}
    net.fit(data.features[rows], y.astype(np.float32), epochs, size, verbose=False, **options)
    report(len(team) * (1 - net.epochs_done / epochs))
    with working_on(device):
        for keeper in keepers:
            keeper.put_best()
    held = np.flatnonzero(is_held_out.any(axis=1))
    outputs = cores.predict(net, data.features[held])
    net.to("cpu")
    for member in members:
        member.finish()
    return [
        Trained(member, each.recipe, held[is_own], outputs[is_own, place])
        for place, (member, each, is_own) in enumerate(
            zip(members, team, is_held_out[held].T, strict=True)
        )
    ]


def _survivors(
    data: TrainingSet, device: str, report: Callable[[float], None], team: Sequence[Job]
) -> list[Trained]:
    """A team's loss does not say which member diverged, so then each is trained alone."""
    try:
        return _train_team(data, team, device, report)
    except DivergenceError:
        alone = [[each] for each in team] if len(team) > 1 else []
        return [found for one in alone for found in _survivors(data, device, report, one)]


def teams_for(device: str, jobs: Sequence[Job]) -> list[list[Job]]:
    return [[each] for each in jobs] if device == "cpu" else [list(jobs)]


class _Stopped(Exception):
    """Ends a member's training when the fit as a whole has failed, or was interrupted."""


def train(
    data: TrainingSet, jobs: Sequence[Job], device: str, report: Callable[[float], None]
) -> list[Trained]:
    """The members that did not diverge."""
    is_over, turn = threading.Event(), threading.Lock()

    def step(share: float) -> None:
        if is_over.is_set():
            raise _Stopped
        with turn:
            report(share)

    work = partial(_survivors, data, device, step)
    teams = cores.on_cores(work, teams_for(device, jobs), device, is_over.set)
    trained = [member for team in teams for member in team]
    if not trained:
        raise DivergenceError("training diverged in every member; look for extreme sample weights")
    if lost := len(jobs) - len(trained):
        warn(f"{lost} of the {len(jobs)} members diverged, and are left out")
    return trained
